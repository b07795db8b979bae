/* The instructions that touch only registers. lower.py finds each by its name, which follows PTX's. */
#include "machine.h"

#define SHORT(T) \
  INLINE T get_##T(const u32 *p, int l) { return p[l]; } \
  INLINE void put_##T(Plane *p, int l, T x) { p[0][l] = x; }
#define LONG(T) \
  INLINE T get_##T(const u32 *p, int l) { return BITS(T, u64, p[l] | (u64)p[l + 32] << 32); } \
  INLINE void put_##T(Plane *p, int l, T x) { p[0][l] = BITS(u64, T, x), p[1][l] = BITS(u64, T, x) >> 32; }
SHORT(u8) SHORT(s8) SHORT(u16) SHORT(s16) SHORT(u32) SHORT(s32) LONG(u64) LONG(s64) LONG(f64)
INLINE f32 get_f32(const u32 *p, int l) { return BITS(f32, u32, p[l]); }
INLINE void put_f32(Plane *p, int l, f32 x) { p[0][l] = x != x ? 0x7FFFFFFF : BITS(u32, f32, x); } /* one NaN */

#define MIXED(name, D, A, B, C, value) DEFINE(name) { \
  Plane out[2]; \
  const u32 *pa = r[op->r[1]], *pb = r[op->r[2]], *pc = r[op->r[3]], *pd = r[op->r[4]]; \
  LANES { A a = get_##A(pa, l); B b = get_##B(pb, l); C c = get_##C(pc, l); u32 d = pd[l]; put_##D(out, l, value); } \
  commit(r[op->r[0]], out[0], mask); \
  if (sizeof(D) == 8) commit(r[op->r[0] + 1], out[1], mask); }
#define FROM(name, D, T, value) MIXED(name##_##T, D, T, T, T, value)
#define SAME(name, T, value) FROM(name, T, T, value)
#define WIDTH(T) (8 * (u32)sizeof(T))
#define MIN(a, b) ((a) < (b) ? (a) : (b))

/* Integers */
#define ORDERED(T) \
  FROM(setp_eq, u32, T, a == b) FROM(setp_lt, u32, T, a < b) FROM(setp_le, u32, T, a <= b) \
  FROM(setp_ne, u32, T, a < b || a > b) FROM(setp_gt, u32, T, a > b) FROM(setp_ge, u32, T, a >= b)
#define INTEGER(T, Wide) ORDERED(T) \
  SAME(add, T, a + b) SAME(sub, T, a - b) SAME(mul_lo, T, a * b) SAME(mad_lo, T, a * b + c) \
  SAME(mul_hi, T, (Wide)a * b >> WIDTH(T)) SAME(mad_hi, T, ((Wide)a * b >> WIDTH(T)) + c) \
  SAME(min, T, a < b ? a : b) SAME(max, T, a > b ? a : b) SAME(neg, T, -a) SAME(abs, T, a < 0 ? -a : a) \
  SAME(div, T, !b ? -1 : b < 0 && b == -1 ? -a : a / b) SAME(rem, T, !b ? -1 : b < 0 && b == -1 ? 0 : a % b) \
  MIXED(shr_##T, T, T, u32, u32, b < WIDTH(T) ? a >> b : -(a < 0))
INTEGER(u16, u32) INTEGER(s16, s32) INTEGER(u32, u64) INTEGER(s32, s64)
INTEGER(u64, unsigned __int128) INTEGER(s64, __int128)
#define WIDENING(T, Wide) FROM(mul_wide, Wide, T, (Wide)a * b) MIXED(mad_wide_##T, Wide, T, T, Wide, (Wide)a * b + c)
WIDENING(u16, u32) WIDENING(s16, s32) WIDENING(u32, u64) WIDENING(s32, s64)

#define BITWISE(T) \
  SAME(mov, T, a) SAME(not, T, ~a) SAME(and, T, a & b) SAME(or, T, a | b) SAME(xor, T, a ^ b) \
  MIXED(selp_##T, T, T, T, u32, c & 1 ? a : b) MIXED(shl_##T, T, T, u32, u32, b < WIDTH(T) ? a << b : 0)
BITWISE(u16) BITWISE(u32) BITWISE(u64)

INLINE u64 ones(u32 count) { return count < 64 ? (1ul << count) - 1 : ~0ul; }
INLINE u64 field(u64 a, u32 at, u32 length, u32 width, int is_signed) {
  u64 kept = ones(at < width ? MIN(length, width - at) : 0);
  return (a >> (at & 63) & kept) | (is_signed && length && a >> MIN(at + length - 1, width - 1) & 1 ? ~kept : 0);
}
INLINE u64 reversed(u64 a, int width) { u64 b = 0; while (width--) b = b << 1 | (a & 1), a >>= 1; return b; }
#define FIELDS(U, S) \
  MIXED(bfe_##U, U, U, u8, u8, field(a, b, c, WIDTH(U), 0)) MIXED(bfe_##S, U, U, u8, u8, field(a, b, c, WIDTH(U), 1)) \
  MIXED(bfi_##U, U, U, U, u8, c < WIDTH(U) ? (b & ~(ones(d & 255) << c)) | (a & ones(d & 255)) << c : b) \
  FROM(popc, u32, U, __builtin_popcountl(a)) FROM(clz, u32, U, a ? __builtin_clzl(a) - 64 + WIDTH(U) : WIDTH(U)) \
  FROM(bfind, u32, U, a ? 63 - __builtin_clzl(a) : -1) SAME(brev, U, reversed(a, WIDTH(U))) \
  FROM(bfind_shiftamt, u32, U, a ? __builtin_clzl(a) - 64 + WIDTH(U) : -1)
FIELDS(u32, s32) FIELDS(u64, s64)
SAME(shf_l_wrap, u32, ((u64)b << 32 | a) << (c & 31) >> 32) SAME(shf_r_wrap, u32, ((u64)b << 32 | a) >> (c & 31))
SAME(shf_l_clamp, u32, ((u64)b << 32 | a) << MIN(c, 32) >> 32) SAME(shf_r_clamp, u32, ((u64)b << 32 | a) >> MIN(c, 32))
SAME(szext_clamp, u32, field(a, 0, MIN(b, 32), 32, 0)) SAME(szext_wrap, u32, field(a, 0, b & 31, 32, 0))
SAME(szext_clamp, s32, field(a, 0, MIN((u32)b, 32), 32, 1)) SAME(szext_wrap, s32, field(a, 0, b & 31, 32, 1))
SAME(pack, u32, (a & ((1u << c) - 1)) | b << c)
INLINE u32 pick(u32 a, u32 b, u32 choice) {
  u32 byte = (choice & 4 ? b : a) >> 8 * (choice & 3) & 255;
  return choice & 8 ? (byte >> 7) * 255 : byte;
}
SAME(prmt, u32, pick(a, b, c) | pick(a, b, c >> 4) << 8 | pick(a, b, c >> 8) << 16 | pick(a, b, c >> 12) << 24)
#define TERM(i) (-(d >> i & 1) & (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c))
SAME(lop3, u32, TERM(0) | TERM(1) | TERM(2) | TERM(3) | TERM(4) | TERM(5) | TERM(6) | TERM(7))

/* Floating point. `f` ends the names of the type's functions in C. */
#define LESSER(f) (a < b || (a == b && copysign##f(1, a) < 0))
#define FLOATING(T, f) ORDERED(T) \
  SAME(add, T, a + b) SAME(sub, T, a - b) SAME(mul, T, a * b) SAME(fma, T, fma##f(a, b, c)) SAME(div, T, a / b) \
  SAME(rcp, T, 1 / a) SAME(sqrt, T, sqrt##f(a)) SAME(neg, T, -a) SAME(abs, T, fabs##f(a)) \
  SAME(rint, T, rint##f(a)) SAME(saturate, T, a > 0 ? MIN(a, 1) : 0) \
  SAME(min, T, b != b || LESSER(f) ? a : b) SAME(max, T, a != a || LESSER(f) ? b : a) \
  SAME(min_NaN, T, a != a || LESSER(f) ? a : b) SAME(max_NaN, T, b != b || LESSER(f) ? b : a) \
  FROM(setp_equ, u32, T, !(a < b || a > b)) FROM(setp_ltu, u32, T, !(a >= b)) FROM(setp_leu, u32, T, !(a > b)) \
  FROM(setp_neu, u32, T, a != b) FROM(setp_gtu, u32, T, !(a <= b)) FROM(setp_geu, u32, T, !(a < b)) \
  FROM(setp_num, u32, T, a == a && b == b) FROM(setp_nan, u32, T, a != a || b != b) \
  FROM(testp_finite, u32, T, fabs##f(a) < INFINITY) FROM(testp_infinite, u32, T, fabs##f(a) == INFINITY) \
  FROM(cvt_f16, u32, T, to_f16(a)) FROM(cvt_e4m3_satfinite, u32, T, encode(a, 8, 3, 0x7E)) \
  FROM(cvt_e5m2_satfinite, u32, T, encode(a, 8, 2, 0x7B)) FROM(cvt_f16_satfinite, u32, T, encode(a, 16, 10, 0x7BFF))
FLOATING(f32, f) FLOATING(f64, )
SAME(flush, f32, flush(a))
MIXED(copysign_f32, u32, u32, u32, u32, b << 1 >> 1 | a >> 31 << 31) SAME(copysign, f64, copysign(b, a))

/* Approximations. The error fills the bound of the PTX manual, less the final rounding. As in hardware it is a
   function of the input, and vanishes where that is trivial: the hash of 0 is 0. */
INLINE f64 noise(u32 x) { x *= 0x9E3779B1, x ^= x >> 15; return (s32)(x * 0x85EBCA6B) * 0x1p-31; }
INLINE f64 noise_of(f32 x) { return noise(BITS(u32, f32, x) & 0x7FFFFF); }
INLINE f64 off(f64 exact, f64 ulps, f64 by) { return exact * (1 + (ulps - 0.5) * 0x1p-24 * by); }
SAME(ex2_approx, f32, off(exp2(a), 2, a == rintf(a) ? 0 : noise_of(a)))
SAME(rcp_approx, f32, off(1. / a, 1, noise_of(a))) SAME(div_full, f32, off((f64)a / b, 2, noise_of(b)))
SAME(div_approx, f32, fabsf(b) > 0x1p126f ? a * copysignf(0, b) : off((f64)a / b, 2, noise_of(b)))
SAME(sqrt_approx, f32, off(sqrt(a), 1, noise_of(a))) SAME(rsqrt_approx, f32, off(1 / sqrt(a), 1.5, noise_of(a)))
SAME(lg2_approx, f32, log2(a) + 0x1.8p-23 * noise_of(a))
SAME(sin_approx, f32, a ? sin(a) + 0x1p-21 * noise_of(a) : a) SAME(cos_approx, f32, cos(a) + 0x1p-21 * noise_of(a))
SAME(tanh_approx, f32, fabsf(a) > 9 ? tanh(a) : tanh(a) * (1 - 0x1.fp-12 * fabs(noise_of(a))))
INLINE f64 upper(f64 x) { return fabs(x) < 0x1p-1022 ? copysign(0, x) : BITS(f64, u64, BITS(u64, f64, x) >> 32 << 32); }
SAME(rcp_approx_ftz, f64, upper(1 / upper(a))) SAME(rsqrt_approx_ftz, f64, upper(1 / sqrt(upper(a))))
SAME(rsqrt_approx, f64, 1 / sqrt(a))

/* Conversions. Those to integers follow `rint`, and saturate. */
#define WHOLE(T, F, low, high) FROM(cvt_##T, T, F, \
  a != a ? (sizeof(F) == 8 || sizeof(T) == 8 ? (T)(1ul << (WIDTH(T) - 1)) : 0) : a <= low ? low : a >= (F)high ? high : (T)a)
#define CONVERTS(T, low, high) WHOLE(T, f32, low, high) WHOLE(T, f64, low, high) \
  FROM(cvt_f32, f32, T, a) FROM(cvt_f64, f64, T, a) FROM(extend32, u32, T, a) FROM(extend64, u64, T, a)
CONVERTS(u8, 0, UINT8_MAX) CONVERTS(u16, 0, UINT16_MAX) CONVERTS(u32, 0, UINT32_MAX) CONVERTS(u64, 0, UINT64_MAX)
CONVERTS(s8, INT8_MIN, INT8_MAX) CONVERTS(s16, INT16_MIN, INT16_MAX)
CONVERTS(s32, INT32_MIN, INT32_MAX) CONVERTS(s64, INT64_MIN, INT64_MAX)
FROM(cvt_f64, f64, f32, a) FROM(cvt_f32, f32, f64, a) FROM(cvt_bf16, u32, f64, to_bf16(a))
#define WIDENS(T) MIXED(cvt_f32_##T, f32, u32, u32, u32, from_##T(a))
WIDENS(f16) WIDENS(bf16) WIDENS(e4m3) WIDENS(e5m2)
#define FROM_BITS(name, nan, value) MIXED(name##_f32, u32, u32, u32, u32, a << 1 > 0xFF000000 ? nan : value)
FROM_BITS(cvt_bf16, 0x7FFF, (a + 0x7FFF + (a >> 16 & 1)) >> 16) FROM_BITS(cvt_bf16_rz, 0x7FFF, a >> 16)
FROM_BITS(cvt_tf32_rna, 0x7FFFE000, (a + 0x1000) & ~0x1FFF)
FROM_BITS(cvt_tf32, 0x7FFFE000, (a + 0xFFF + (a >> 13 & 1)) & ~0x1FFF)
FROM(cvt_f16_rz, u32, f32, encode(a, 16, 10, fabsf(a) == INFINITY ? 0x7C00 : 0x7BFF))

/* Across the lanes of a warp */
#define SHUFFLE(name, source, is_valid) DEFINE(shfl_##name##_u32) { \
  Plane out, valid; \
  LANES { \
    s32 b = r[op->r[2]][l] & 31, c = r[op->r[3]][l], segment = c >> 8 & 31; \
    s32 first = l & segment, last = first | (c & 31 & ~segment), j = source; \
    valid[l] = is_valid, out[l] = r[op->r[1]][is_valid ? j : l]; \
  } \
  commit(r[op->r[0]], out, mask), commit(r[op->r[5]], valid, mask); }
SHUFFLE(up, l - b, j >= last) SHUFFLE(down, l + b, j <= last)
SHUFFLE(bfly, l ^ b, j <= last) SHUFFLE(idx, first | (b & ~segment), j <= last)

#define ACROSS(name, T, start, step) DEFINE(name) { \
  Plane out; \
  for (u32 todo = mask, members; todo; todo &= ~members) { \
    T a = start; \
    members = (r[op->r[2]][__builtin_ctz(todo)] & mask) | (todo & -todo); \
    EACH(members) { T b = r[op->r[1]][l]; a = step; } \
    EACH(members) out[l] = a; \
  } \
  commit(r[op->r[0]], out, mask); }
#define REDUX(T, low, high) ACROSS(redux_add_##T, T, 0, a + b) \
  ACROSS(redux_min_##T, T, high, MIN(a, b)) ACROSS(redux_max_##T, T, low, a > b ? a : b)
REDUX(u32, 0, UINT32_MAX) REDUX(s32, INT32_MIN, INT32_MAX)
ACROSS(redux_and_u32, u32, ~0u, a & b) ACROSS(redux_or_u32, u32, 0, a | b) ACROSS(redux_xor_u32, u32, 0, a ^ b)
ACROSS(vote_all_u32, u32, 1, a & b) ACROSS(vote_any_u32, u32, 0, a | b) ACROSS(vote_ballot_u32, u32, 0, a | (b & 1) << l)
DEFINE(activemask_u32) { EACH(mask) r[op->r[0]][l] = mask; }
DEFINE(nothing) {}

/* D += A B, with `size` rows, 8 columns and `count` terms. Each fragment is a run of registers, whose
   elements are read by `element` from `x`. Four lanes share a row of A or D, or a column of B. */
#define MMA(name, T, Raw, per, element) DEFINE(mma_##name) { \
  T a[16][32], b[32][8], d[16][8]; \
  int step = sizeof(Raw) / 4, halves = op->size / 8; \
  for (int i = 0; i < op->count / (4 * per); i++) LANES for (int j = 0; j < per; j++) { \
    int k = (4 * i + l % 4) * per + j; \
    Raw x = get_##Raw(r[op->r[2] + i * step], l) >> j * (32 / per); \
    b[k][l / 4] = element; \
    for (int h = 0; h < halves; h++) \
      x = get_##Raw(r[op->r[1] + (i * halves + h) * step], l) >> j * (32 / per), a[l / 4 + 8 * h][k] = element; \
  } \
  for (int i = 0; i < 2 * halves; i++) LANES d[l / 4 + i / 2 * 8][l % 4 * 2 + i % 2] = get_##T(r[op->r[0] + i * step], l); \
  for (int k = 0; k < op->count; k++) for (int m = 0; m < op->size; m++) for (int n = 0; n < 8; n++) \
    d[m][n] += a[m][k] * b[k][n]; \
  for (int i = 0; i < 2 * halves; i++) LANES put_##T(r + op->r[0] + i * step, l, d[l / 4 + i / 2 * 8][l % 4 * 2 + i % 2]); }
MMA(f16, f32, u32, 2, from_f16(x)) MMA(bf16, f32, u32, 2, from_bf16(x)) MMA(tf32, f32, u32, 1, BITS(f32, u32, x & ~0x1FFF))
MMA(e4m3, f32, u32, 4, from_e4m3(x)) MMA(e5m2, f32, u32, 4, from_e5m2(x))
MMA(s8, s32, u32, 4, (s8)x) MMA(u8, s32, u32, 4, (u8)x) MMA(f64, f64, u64, 1, BITS(f64, u64, x))
