/* What the parts of the executor share. lower.py and machine.py mirror the enums, Op, View and Launch. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef uint8_t u8; typedef uint16_t u16; typedef uint32_t u32; typedef uint64_t u64;
typedef int8_t s8; typedef int16_t s16; typedef int32_t s32; typedef int64_t s64;
typedef float f32; typedef double f64;
#define INLINE static inline __attribute__((always_inline))
#define LANES for (int l = 0; l < 32; l++)
#define EACH(mask) for (u32 left = (mask), l; left && (l = __builtin_ctz(left), 1); left &= left - 1)
#define BITS(to, from, x) ((union { from a; to b; }){x}.b)

/* A register of a warp. One of 64 bits is two planes, the low one first. A predicate is the lowest bit. */
typedef u32 Plane[32];
enum { DISCARD, TID = 2, LANEID, WARPID, CTAID, NTID = CTAID + 3, NCTAID };

enum { PLAIN, TO_ZERO, DOWN, UP, COLLECTIVE, BRANCH, BARRIER, EXIT }; /* kinds; three are rounding modes */
enum { SHORT_ADDRESS = 1, INDIRECT = 2, ATOMIC = 4, ACQUIRE = 8, RELEASE = 16, POLLS = 32 }; /* flags */
typedef struct Op {
  void (*run)(Plane *, const struct Op *, u32 mask);
  s64 offset;      /* from an address, or the target of a branch */
  s32 kind, guard; /* a plane, negative if negated, or 0 */
  s32 r[6];        /* planes: the result or the address, then the other operands */
  s32 size, count; /* of the elements that move */
  u32 flags;
  u32 loads; /* a load's own bit, or the bits of the loads that a store depends on */
} Op;
#define DEFINE(name) void op_##name(Plane *r, const Op *op, u32 mask)

/* The top bits of an address say which view it was derived from. */
enum { TAG_SHIFT = 52, UNTAGGED = 0, LOCAL, SHARED, MODULE, ARGUMENTS, MAX_VIEWS = 4096 };
typedef struct { u64 start, size, loaded, stored; } View;

typedef struct {
  const Op *code;
  const u64 *constants; /* pairs of a plane and a value */
  View *views;
  void (*find)(u64 address, View *allocation);
  s64 constant_count, planes, view_count, threads, grid[3], seed, in_order;
  s64 dry_program; /* if not negative, only this one runs, on memory that reads as zeros */
  s64 fault_op, fault_view, fault_program;
  char fault[400];
} Launch;

typedef struct {
  Plane *r;
  char *local;
  u32 pc[32], live, parked, index;
  u32 used, raced; /* bits of loads: those that it stored something from, and those that met another's store */
  struct { const Op *op; int view; u64 offset; } race[32];
} Warp;

/* Programs run one after another, and so do the warps between two barriers. Counting those runs therefore gives
   each access a time, and the starts of the current program, phase and warp say which times are concurrent. */
typedef struct { u32 program, phase, warp, now; } Clock;

#pragma GCC visibility push(hidden)
extern Launch *launch;
extern Warp *warp;
extern Clock times;
_Noreturn void fail(const Op *op, int view, const char *format, ...);
void open_memory(void), close_memory(void), begin_program(void), end_warp(Warp *);
#pragma GCC visibility pop

INLINE void commit(u32 *to, const u32 *from, u32 mask) {
  if (mask == ~0u) memcpy(to, from, sizeof(Plane));
  else LANES to[l] = mask >> l & 1 ? from[l] : to[l];
}

INLINE f32 flush(f32 x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
INLINE f32 from_bf16(u32 h) { return BITS(f32, u32, h << 16); }
INLINE f32 from_f16(u32 h) {
  u32 size = h & 0x7FFF, scaled = BITS(u32, f32, (s32)size * 0x1p-24f);
  u32 bits = size < 0x400 ? scaled : (size << 13) + (size < 0x7C00 ? 112 << 23 : 224 << 23);
  return BITS(f32, u32, bits | (h & 0x8000) << 16);
}
INLINE f32 from_e5m2(u32 h) { return from_f16(h << 8); }
INLINE f32 from_e4m3(u32 h) { return (h & 0x7F) == 0x7F ? NAN : from_f16((h & 0x80) << 8 | (h & 0x7F) << 7) * 256; }

/* The code of x in a small format, in the current rounding mode, and at most `limit` in size. */
INLINE u32 encode(f64 x, int bits, int mantissa, s32 limit) {
  s32 least = 2 - (1 << (bits - mantissa - 2)), high = BITS(u64, f64, x) >> 32;
  s32 exponent = (high >> 20 & 0x7FF) - 1023;
  exponent = exponent < least ? least : exponent > 200 ? 200 : exponent;
  f64 steps = fabs(rint(x * BITS(f64, u64, (u64)(1023 + mantissa - exponent) << 52)));
  s32 code = ((exponent - least) << mantissa) + (s32)(steps < 0x1p20 ? steps : 0x1p20);
  return x != x ? (1 << (bits - 1)) - 1 : (code < limit ? code : limit) | (u32)high >> 31 << (bits - 1);
}
INLINE u32 to_f16(f64 x) { return encode(x, 16, 10, 0x7C00); }
INLINE u32 to_bf16(f64 x) { return encode(x, 16, 7, 0x7F80); }
