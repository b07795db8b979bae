/* Runs a launch: its programs in a shuffled order, and likewise each one's warps from barrier to barrier. */
#include <fenv.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include "machine.h"

enum { MAX_TURNS = 1 << 27 }; /* of the loops of one warp between two barriers: seconds here, so it is a hang */

Launch *launch;
Warp *warp;
Clock times;
static jmp_buf failed;
static u64 chance;

void fail(const Op *op, int view, const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(launch->fault, sizeof(launch->fault), format, values);
  va_end(values);
  launch->fault_op = op ? op - launch->code : -1, launch->fault_view = view;
  longjmp(failed, 1);
}

static void order(u32 *items, u64 count, int shuffled) {
  for (u64 i = 0; i < count; i++) {
    chance = chance * 6364136223846793005 + 1442695040888963407;
    u64 j = shuffled ? (chance >> 32) * (i + 1) >> 32 : i;
    items[i] = items[j], items[j] = i;
  }
}

/* Up to the next barrier. Of lanes that have diverged, those furthest behind go first, so they meet again. */
static void advance(Warp *w) {
  static const int modes[] = {[TO_ZERO] = FE_TOWARDZERO, [DOWN] = FE_DOWNWARD, [UP] = FE_UPWARD};
  const Op *code = launch->code;
  Plane *r = w->r;
  u32 turns = 0;
choose:
  if (!w->live) return;
  u32 ready = w->live & ~w->parked, pc = -1, stop = -1, here = 0;
  LANES { u32 at = (ready ?: w->live) >> l & 1 ? w->pc[l] : -1; pc = at < pc ? at : pc; }
  LANES here |= (u32)(w->pc[l] == pc) << l;
  here &= w->live, w->parked &= ~here;
  EACH(w->live & ~here) if (w->pc[l] > pc && w->pc[l] < stop) stop = w->pc[l];
  for (u32 first = pc; pc != stop; pc++) {
    const Op *op = code + pc;
    u32 mask = here;
    if (op->guard) {
      u32 holds = 0, *p = r[abs(op->guard)];
      LANES holds |= (p[l] & 1) << l;
      if (!(mask &= op->guard > 0 ? holds : ~holds)) continue;
    }
    if (op->kind == PLAIN) { op->run(r, op, mask); continue; }
    switch (op->kind) {
      case BRANCH:
        if (++turns > MAX_TURNS) fail(op, 0, "a loop does not end");
        if (mask == w->live) { pc = op->offset - 1; continue; }
        LANES w->pc[l] = mask >> l & 1 ? op->offset : here >> l & 1 ? pc + 1 : w->pc[l];
        goto choose;
      case EXIT:
        w->live &= ~mask;
        if (!(here &= ~mask)) goto choose;
        continue;
      case COLLECTIVE:
      case BARRIER:
        if (here != w->live && (ready || pc != first)) { w->parked |= here; goto leave; }
        if (op->kind == COLLECTIVE) { op->run(r, op, mask); continue; }
        if (mask != w->live) fail(op, 0, "only some lanes of a warp reach a barrier");
        LANES w->pc[l] = pc + 1;
        return;
      default:
        fesetround(modes[op->kind]), op->run(r, op, mask), fesetround(FE_TONEAREST);
    }
  }
leave:
  LANES w->pc[l] = here >> l & 1 ? pc : w->pc[l];
  goto choose;
}

static void run_program(Warp *warps, int count, u64 program) {
  u64 x = launch->grid[0], y = launch->grid[1];
  launch->fault_program = program;
  begin_program();
  for (Warp *w = warps; w < warps + count; w++) {
    w->live = ~0u, w->parked = w->used = w->raced = 0;
    u32 id[3] = {program % x, program / x % y, program / x / y};
    LANES w->pc[l] = 0;
    for (int i = 0; i < 3; i++) LANES w->r[CTAID + i][l] = id[i];
  }
  times.program = times.now + 1;
  for (u32 live = 1, turn[32] = {0}; live;) {
    times.phase = times.now + 1, live = 0;
    if (times.now >> 29) fail(0, 0, "the launch does not end, or is too long to check for races");
    order(turn, count, 1);
    for (int i = 0; i < count; i++) {
      warp = warps + turn[i], times.warp = ++times.now;
      advance(warp);
      live |= warp->live;
    }
  }
  for (int i = 0; i < count; i++) end_warp(warps + i);
}

/* Returns whether it failed. Not reentrant. */
int execute(Launch *given) {
  static Warp warps[32];
  launch = given, chance = launch->seed, times = (Clock){0};
  int count = launch->threads / 32, dry = launch->dry_program >= 0;
  u64 programs = dry ? 1 : launch->grid[0] * launch->grid[1] * launch->grid[2];
  u64 local_bytes = 32 * launch->views[LOCAL].size;
  Plane *registers = aligned_alloc(sizeof(Plane), count * launch->planes * sizeof(Plane));
  char *local = calloc(count, local_bytes + 1), *shared = aligned_alloc(16, launch->views[SHARED].size + 16);
  u32 *turn = calloc(programs, sizeof(u32));
  memset(registers, 0xFF, count * launch->planes * sizeof(Plane));
  launch->views[SHARED].start = (u64)shared;
  for (int i = 0; i < count; i++) {
    Plane *r = registers + i * launch->planes;
    warps[i].r = r, warps[i].local = local + i * local_bytes, warps[i].index = i;
    LANES r[TID][l] = 32 * i + l, r[LANEID][l] = l, r[WARPID][l] = i, r[NTID][l] = launch->threads;
    for (int j = 0; j < 3; j++) LANES r[NCTAID + j][l] = launch->grid[j];
    for (const u64 *c = launch->constants; c < launch->constants + 2 * launch->constant_count; c += 2)
      LANES r[c[0]][l] = c[1], r[c[0] + 1][l] = c[1] >> 32;
  }
  fenv_t host; /* which may flush subnormals */
  fegetenv(&host), fesetenv(FE_DFL_ENV);
  open_memory();
  order(turn, programs, !launch->in_order);
  if (!setjmp(failed))
    for (u64 i = 0; i < programs; i++) run_program(warps, count, dry ? launch->dry_program : turn[i]);
  close_memory();
  fesetenv(&host);
  free(registers), free(local), free(shared), free(turn);
  return launch->fault[0] != 0;
}
