/* Mistakes, each of which must end the job with one message. The last PE makes them. */
#include <signal.h>

#include "check.h"

static long word[4], lock, sync_array[SHMEM_SYNC_SIZE];
static char large[1 << 20];

int main(int argc, char **argv) {
  CASE(before_init) shmem_barrier_all();
  shmem_init(), find_place();
  long on_stack = argc, *heap = shmem_malloc(64), *freed = shmem_malloc(64);
  shmem_ctx_t ctx;
  shmem_free(freed), shmem_ctx_create(0, &ctx), shmem_ctx_destroy(ctx);
  int is_last = me == pes - 1;
  if (is_last) puts("so far");

  CASE(types) is_last ? shmem_long_sum_reduce(SHMEM_TEAM_WORLD, word, word, 1) : shmem_double_sum_reduce(SHMEM_TEAM_WORLD, (double *)heap, (double *)heap, 1);
  CASE(sizes) shmem_malloc(8 + is_last);
  CASE(roots) shmem_broadcast64(word, word + 1, 1, is_last, 0, 0, pes, sync_array);
  CASE(lengths) shmem_broadcast64(word, word + 2, 1 + is_last, 0, 0, 0, pes, sync_array);
  CASE(no_root) shmem_broadcast64(word, word + 1, 1, !is_last, 0, 0, pes, sync_array);
  CASE(skips_broadcast) if (!is_last) shmem_broadcast64(word, word + 1, 1, 0, 0, 0, pes, sync_array);
  CASE(team_roots) {
    shmem_team_t team;
    shmem_team_split_strided(SHMEM_TEAM_WORLD, 0, 1, pes, NULL, 0, &team);
    shmem_long_broadcast(team, word, word + 1, 1, is_last), shmem_barrier_all();
  }
  CASE(deadlock) if (is_last) shmem_long_wait_until(word, SHMEM_CMP_EQ, 1);
  if (is_last) {
    CASE(bad_pe) shmem_long_p(word, 1, pes);
    CASE(negative_pe) shmem_getmem(&on_stack, heap, 8, -1);
    CASE(not_symmetric) shmem_long_put(&on_stack, word, 1, 0);
    CASE(too_long) shmem_long_get(word, heap, 1 << 30, 0);
    CASE(overflow) shmem_long_put(heap, word, SIZE_MAX / 4, 0);
    CASE(misaligned) shmem_int_atomic_inc((int *)((char *)heap + 2), 0);
    CASE(double_free) shmem_free(freed);
    CASE(stale_context) shmem_ctx_long_p(ctx, word, 1, 0);
    CASE(bad_cmp) shmem_long_test(word, 77, 0);
    CASE(outside_set) shmem_barrier(0, 0, 1, sync_array);
    CASE(not_held) shmem_clear_lock(&lock);
    CASE(held_twice) shmem_set_lock(&lock), shmem_set_lock(&lock);
    CASE(skips_barrier) return done();
    CASE(returns_early) return 0;
    CASE(crash) *(volatile long *)(on_stack * 8) = 1;
    CASE(bad_source) shmem_putmem(large, (void *)(on_stack * 8), sizeof large, 0), shmem_quiet();
    CASE(signal) raise(SIGSEGV);
  }
  shmem_barrier_all();
  return done();
}
