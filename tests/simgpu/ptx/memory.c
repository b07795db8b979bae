/* The instructions that touch memory, each checked for bounds, alignment and races. */
#include <sys/mman.h>
#include "machine.h"

enum { LOAD, STORE, UPDATE };
static const char *const ACCESSES[] = {"load", "store", "atomic"};
enum { WAS_ATOMIC = 1u << 31, WAS_SCATTERED = 1u << 30, TIME = WAS_SCATTERED - 1 };
enum { MAX_POLLS = 1 << 18 }; /* per program; nothing that it waits for can change meanwhile */

/* The history of 1 << shift bytes: the time of a write, and of a read. For reads in one phase, who made them. */
typedef struct { u32 written, read, warps, loads; } Cell;
/* Overlapping views share one. Cells start wide, and split when a narrower access comes. */
typedef struct { u64 start, stop; Cell *cells; int shift; } Shadow;
static Shadow shadows[MAX_VIEWS], *shadow_of[MAX_VIEWS];
static u32 polls;

/* Atomics that order other accesses */
typedef struct { Clock at; char *address; u32 flags; } Event;
static Event *events;
static size_t event_count, event_room;
static u8 *known; /* by time: whether it happens before `known_at` */
static u32 known_at;

static void *zeros(size_t count, size_t size) {
  void *p = calloc(count, size);
  if (!p) fail(0, 0, "no host memory left to look for races");
  return p;
}

static void add_shadow(int view) {
  View *v = launch->views + view;
  Shadow *s = shadow_of[view] = shadows + view;
  *s = (Shadow){v->start, v->start + v->size};
  for (int i = ARGUMENTS; view > i; i++) {
    Shadow *other = shadow_of[i];
    if (other == s || other->cells || other->stop <= s->start || s->stop <= other->start) continue;
    if (other->start < s->start) s->start = other->start;
    if (other->stop > s->stop) s->stop = other->stop;
    for (int j = i; j < view; j++) if (shadow_of[j] == other) shadow_of[j] = s;
  }
}
void open_memory(void) {
  event_count = known_at = 0;
  for (int view = SHARED; view < launch->view_count; view++) add_shadow(view);
}
static size_t cell_bytes(Shadow *s, int shift) { return (((s->stop - s->start) >> shift) + 16) * sizeof(Cell); }
static void release(Shadow *s) { if (s->cells) munmap(s->cells, cell_bytes(s, s->shift)); }
void close_memory(void) { for (int view = SHARED; view < launch->view_count; view++) release(shadows + view); }
void begin_program(void) {
  View *shared = launch->views + SHARED;
  for (u64 i = 0; i < shared->size / 2; i++) ((u16 *)shared->start)[i] = 0x7FFF; /* NaN, as in new allocations */
  polls = 0;
}

static void split(Shadow *s, int shift) {
  if (!s->cells) s->start &= ~15ul;
  int lazily = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE; /* a launch may touch little of a huge tensor */
  Cell *cells = mmap(0, cell_bytes(s, shift), PROT_READ | PROT_WRITE, lazily, -1, 0);
  if (cells == MAP_FAILED) fail(0, 0, "no host memory left to look for races");
  for (u64 i = 0, by = s->shift - shift; s->cells && i <= (s->stop - s->start) >> s->shift; i++)
    if (s->cells[i].written | s->cells[i].read)
      for (int j = 0; j < 1 << by; j++) cells[(i << by) + j] = s->cells[i];
  release(s);
  s->cells = cells, s->shift = shift;
}

static void know(Clock at) {
  memset(known + at.program, 1, at.phase - at.program);
  memset(known + at.warp, 1, at.now - at.warp + 1);
}
/* Whether a chain of releases and acquires leads from `time` to now. It is followed backwards. */
static int ordered(u32 time) {
  if (!event_count) return 0;
  if (known_at != times.now) {
    size_t room = 2 * event_count + 1;
    char **acquired = zeros(room, sizeof(char *));
    free(known), known = 0, known = zeros(times.now + 1, 1), known_at = times.now;
    know(times);
    for (Event *e = events + event_count; e-- > events;) {
      size_t slot = (u64)e->address * 0x9E3779B97F4A7C15 % room;
      while (acquired[slot] && acquired[slot] != e->address) slot = (slot + 1) % room;
      if (e->flags & RELEASE && acquired[slot]) know(e->at);
      if (e->flags & ACQUIRE && known[e->at.now]) acquired[slot] = e->address;
    }
    free(acquired);
  }
  return known[time];
}
static void synchronise(const Op *op, char *address) {
  if (event_count == event_room) events = realloc(events, (event_room = 2 * event_room + 64) * sizeof(Event));
  events[event_count++] = (Event){times, address, op->flags};
  times.now++;
}

static _Noreturn void race(const Op *op, int view, u64 offset, int access, const char *other, u32 time) {
  fail(op, view, "race: %s through {} of byte %lu, which another %s %s with no barrier or atomic between",
       ACCESSES[access], offset, time < times.program ? "program" : "warp", other);
}
/* A block smaller than its program is loaded by several warps, and stored by one. The others drop what they
   read, so a read that meets a write of its own program counts once its warp has stored something from it. */
static void suspect(Warp *reader, u32 loads, const Op *op, int view, u64 offset) {
  EACH(loads & ~reader->raced) reader->race[l].op = op, reader->race[l].view = view, reader->race[l].offset = offset;
  reader->raced |= loads;
}
void end_warp(Warp *w) {
  EACH(w->raced & w->used)
    fail(w->race[l].op, w->race[l].view, "race: one warp writes byte %lu through {} and another reads it, "
         "with no barrier or atomic between", w->race[l].offset);
}

INLINE void record(const Op *op, int view, char *p, u32 size, int access, const char *value) {
  View *v = launch->views + view;
  Shadow *s = shadow_of[view];
  int shift = __builtin_ctz(size), atomic = op->flags & ATOMIC, dry = launch->dry_program >= 0;
  if (!s->cells || shift < s->shift) split(s, shift);
  u32 width = 1 << s->shift, me = 1u << warp->index, earlier = view == SHARED || dry ? 0 : times.program - 1;
  u32 mark = atomic ? WAS_ATOMIC : op->flags & INDIRECT && view != SHARED ? WAS_SCATTERED : 0;
  Cell *c = s->cells + (((u64)p - s->start) >> s->shift);
  for (u32 i = 0; i < size; i += width, c++) {
    u32 written = c->written & TIME;
    u64 offset = (u64)p + i - v->start;
    if (access != STORE && !c->read && !(c->written & WAS_ATOMIC)) v->loaded += width;
    if (access != LOAD && !written) v->stored += width;
    int concurrent = written - 1 < earlier || (written - times.phase < times.warp - times.phase && !dry);
    /* Atomics may meet atomics, and scatters scatters, as eager's do. Any store may repeat a value. */
    if (concurrent && !(c->written & mark & (access == LOAD ? WAS_ATOMIC : ~0u)) &&
        !(access == STORE && !memcmp(p + i, value + i, width)) && !ordered(written)) {
      if (access != LOAD || written < times.program) race(op, view, offset, access, "writes", written);
      suspect(warp, op->loads, op, view, offset);
    }
    if (access != LOAD) {
      if (c->read - 1 < earlier && !ordered(c->read)) race(op, view, offset, access, "reads", c->read);
      if (c->read >= times.phase && c->warps & ~me && !dry && !(c->read < times.warp && ordered(c->read)))
        EACH(c->warps & ~me) suspect(warp - warp->index + l, c->loads, op, view, offset);
      if (!(concurrent && c->written & mark)) c->written = times.now | mark;
    } else if (!atomic && c->read - 1 >= earlier) { /* an earlier program's read conflicts with more */
      if (c->read < times.phase) c->read = times.now, c->warps = c->loads = 0;
      c->warps |= me, c->loads |= op->loads;
    }
  }
}

static int view_around(u64 address) { /* for one that was loaded from memory, or is wild */
  int view = launch->view_count;
  for (int i = ARGUMENTS; i < view; i++) if (address - launch->views[i].start < launch->views[i].size) return i;
  if (view == MAX_VIEWS) fail(0, 0, "too many allocations in one launch");
  launch->find(address, launch->views + view);
  add_shadow(launch->view_count++);
  return view;
}

INLINE u64 address_in(Plane *r, const Op *op, int l) {
  const u32 *base = r[op->r[0]];
  return op->offset + (op->flags & SHORT_ADDRESS ? (s32)base[l] : base[l] | (u64)base[l + 32] << 32);
}

/* Where the bytes are on the host, once the access has been checked. */
INLINE char *reach(const Op *op, int lane, u64 address, u32 size, int access, const void *value) {
  static char nowhere[32] __attribute__((aligned(16)));
  if (op->flags & POLLS && ++polls > MAX_POLLS)
    fail(op, 0, "a loop that polls memory does not end; a program cannot wait for one that has not run yet");
  u64 view = (address + (1ul << (TAG_SHIFT - 1))) >> TAG_SHIFT;
  if (view >= launch->view_count) view = UNTAGGED;
  address -= view << TAG_SHIFT;
  int dry = launch->dry_program >= 0 && (view == UNTAGGED || view >= ARGUMENTS);
  if (view == UNTAGGED && !dry) view = view_around(address);
  View *v = launch->views + view;
  u64 offset = view <= SHARED ? address : address - v->start;
  int outside = offset > v->size || offset + size > v->size;
  if (dry) { /* every index is 0, so a gather counts as it would with distinct ones */
    if (!outside && !(op->flags & INDIRECT)) record(op, view, (char *)address, size, access, 0);
    else v->loaded += access != STORE ? size : 0, v->stored += access != LOAD ? size : 0;
    return memset(nowhere, 0, sizeof(nowhere));
  }
  if (!v->size) fail(op, view, "out-of-bounds %s through {}: freed or not device memory", ACCESSES[access]);
  if (outside)
    fail(op, view, "out-of-bounds %s through {}: byte %ld of a %lu-byte allocation", ACCESSES[access],
         offset < v->size ? v->size : offset, v->size);
  if (address & ((size & -size) - 1)) fail(op, view, "misaligned %s through {}", ACCESSES[access]);
  if (view == LOCAL) return warp->local + lane * v->size + offset;
  char *p = (char *)v->start + offset;
  if (view != MODULE) record(op, view, p, size, access, value);
  if (op->flags & (ACQUIRE | RELEASE)) synchronise(op, p);
  return p;
}

#define MOVES(T) \
  DEFINE(ld_##T) { \
    EACH(mask) { \
      T *p = (T *)reach(op, l, address_in(r, op, l), op->count * sizeof(T), LOAD, 0); \
      for (int i = 0; i < op->count; i++) { \
        r[op->r[1 + i]][l] = p[i]; \
        if (sizeof(T) == 8) r[op->r[1 + i] + 1][l] = (u64)p[i] >> 32; \
      } \
    } \
  } \
  DEFINE(st_##T) { \
    warp->used |= op->loads; \
    EACH(mask) { \
      T value[4]; \
      for (int i = 0; i < op->count; i++) value[i] = operand(r, op->r[1 + i], l, sizeof(T)); \
      T *p = (T *)reach(op, l, address_in(r, op, l), op->count * sizeof(T), STORE, value); \
      for (int i = 0; i < op->count; i++) p[i] = value[i]; \
    } \
  }
INLINE u64 operand(Plane *r, int plane, int l, int size) { return r[plane][l] | (size == 8 ? (u64)r[plane + 1][l] << 32 : 0); }
MOVES(u8) MOVES(u16) MOVES(u32) MOVES(u64)

static char *reach_rarely(const Op *op, int lane, u64 address, u32 size, int access, const void *value) {
  return reach(op, lane, address, size, access, value);
}

#define ATOM(name, T, Raw, value) DEFINE(atom_##name) { \
  warp->used |= op->loads; \
  EACH(mask) { \
    T *p = (T *)reach_rarely(op, l, address_in(r, op, l), sizeof(T), UPDATE, 0), a = *p; \
    T b = BITS(T, Raw, operand(r, op->r[2], l, sizeof(T))), c = BITS(T, Raw, operand(r, op->r[3], l, sizeof(T))); \
    *p = value, r[op->r[1]][l] = BITS(Raw, T, a); \
    if (sizeof(T) == 8) r[op->r[1] + 1][l] = (u64)BITS(Raw, T, a) >> 32; \
  } }
#define NUMERIC(T, Raw) ATOM(add_##T, T, Raw, a + b) ATOM(min_##T, T, Raw, a < b ? a : b) ATOM(max_##T, T, Raw, a > b ? a : b)
#define LOGICAL(T) ATOM(and_##T, T, T, a & b) ATOM(or_##T, T, T, a | b) ATOM(xor_##T, T, T, a ^ b) \
  ATOM(exch_##T, T, T, b) ATOM(cas_##T, T, T, a == b ? c : a)
NUMERIC(u32, u32) NUMERIC(s32, u32) NUMERIC(u64, u64) NUMERIC(s64, u64) LOGICAL(u16) LOGICAL(u32) LOGICAL(u64)
ATOM(add_f64, f64, u64, a + b) ATOM(add_f32, f32, u32, flush(flush(a) + flush(b)))
ATOM(add_f16, u16, u16, to_f16((f64)from_f16(a) + from_f16(b)))
ATOM(add_bf16, u16, u16, to_bf16((f64)from_bf16(a) + from_bf16(b)))

/* Copies at once, which is one of the moments that the hardware may choose. */
DEFINE(cp_async) {
  warp->used |= op->loads;
  EACH(mask) {
    char value[16] = {0};
    u32 size = r[op->r[2]][l];
    if (size > op->size) fail(op, 0, "cp.async reads more than it writes");
    if (size) memcpy(value, reach_rarely(op, l, operand(r, op->r[1], l, 8), size, LOAD, 0), size);
    memcpy(reach_rarely(op, l, address_in(r, op, l), op->size, STORE, value), value, op->size);
  }
}

/* Eight lanes give the rows' addresses of each 8 x 8 matrix. Four lanes hold a row, or if transposed a column. */
INLINE void matrices(Plane *r, const Op *op, int access, int transposed) {
  u16 m[4][8][8];
#define ELEMENT(half) (*(transposed ? &m[i][l % 4 * 2 + half][l / 4] : &m[i][l / 4][l % 4 * 2 + half]))
  if (access == STORE) warp->used |= op->loads;
  for (int i = 0; access == STORE && i < op->count; i++)
    LANES ELEMENT(0) = r[op->r[1 + i]][l], ELEMENT(1) = r[op->r[1 + i]][l] >> 16;
  for (int l = 0; l < 8 * op->count; l++) {
    void *row = m[l / 8][l % 8], *p = reach(op, l, address_in(r, op, l), 16, access, row);
    access == STORE ? memcpy(p, row, 16) : memcpy(row, p, 16);
  }
  for (int i = 0; access == LOAD && i < op->count; i++) LANES r[op->r[1 + i]][l] = ELEMENT(0) | (u32)ELEMENT(1) << 16;
}
DEFINE(ldmatrix) { matrices(r, op, LOAD, 0); }
DEFINE(stmatrix) { matrices(r, op, STORE, 0); }
DEFINE(ldmatrix_trans) { matrices(r, op, LOAD, 1); }
DEFINE(stmatrix_trans) { matrices(r, op, STORE, 1); }

DEFINE(assertfail) {
  if (launch->dry_program >= 0) return;
  EACH(mask) {
    u64 message = operand(r, op->r[0], l, 8);
    fail(op, 0, "device assertion failed: %s", reach_rarely(op, l, message, 1, LOAD, 0));
  }
}
DEFINE(trap) { if (launch->dry_program < 0) fail(op, 0, "trap"); }
