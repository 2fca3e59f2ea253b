/* Teams, active sets, and every collective on both sides of each change of algorithm. */
#include <complex.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include "check.h"

static const size_t COUNTS[] = {0, 1, 7, 64, 65, 130, 512, 513, 1100, 5000, 12000, 70000};
enum { MOST = 70000 };
static long sync_array[SHMEM_SYNC_SIZE];
static long *source, *dest;

static long element(int rank, size_t index) { return 1000003L * rank + index; }

static void fill(int rank, size_t count) {
  for (size_t i = 0; i < count; i++) source[i] = element(rank, i), dest[i] = -1;
}

/* With a size in `set`, it makes the calls on that active set, which must be the same PEs as `team`. */
static void move(shmem_team_t team, const int set[3]) {
  int rank = shmem_team_my_pe(team), size = shmem_team_n_pes(team), root = size - 1;
#define EITHER(name, ...)                                                              \
  if (set[2]) shmem_##name##64(__VA_ARGS__, set[0], set[1], set[2], sync_array);       \
  else CHECK(shmem_##name(team, __VA_ARGS__) == 0)
  for (size_t k = 0; k < sizeof COUNTS / sizeof *COUNTS; k++) {
    size_t n = COUNTS[k], all = n * size, at = 0;
    fill(rank, n + 1);
    EITHER(broadcast, dest, source, n, root);
    for (size_t i = 0; i <= n; i++) CHECK(dest[i] == (i == n || (set[2] && rank == root) ? -1 : element(root, i)));
    EITHER(broadcast, source, source, n, root);
    for (size_t i = 0; i <= n; i++) CHECK(source[i] == element(i == n ? rank : root, i));

    /* The sources lie at different offsets in the second round. */
    for (int shift = 0; shift < 2; shift++) {
      fill(rank, n + size);
      EITHER(fcollect, dest, source + shift * rank, n);
      for (size_t i = 0; i < all; i++) CHECK(dest[i] == element(i / n, i % n + shift * (i / n)));
    }
    EITHER(collect, dest, source, n * rank / size);
    for (int from = 0; from < size; from++)
      for (size_t i = 0; i < n * from / size; i++) CHECK(dest[at++] == element(from, i));
    /* Equal blocks, each in the place where the result begins. */
    for (size_t i = 0; i <= all; i++) dest[i] = i < n ? element(rank, i) : -1;
    EITHER(collect, dest, dest, n);
    for (size_t i = 0; i <= all; i++) CHECK(dest[i] == (i == all ? -1 : element(i / n, i % n)));

    fill(rank, 3 * all);
    EITHER(alltoall, dest, source, n);
    for (size_t i = 0; i < all; i++) CHECK(dest[i] == element(i / n, rank * n + i % n));
    fill(rank, 3 * all);
    EITHER(alltoalls, dest, source, 2, 3, n);
    for (size_t i = 0; i < all; i++) CHECK(dest[2 * i] == element(i / n, 3 * (rank * n + i % n)) && dest[2 * i + 1] == -1);

    fill(rank, n);
    if (set[2]) shmem_long_sum_to_all(dest, source, n, set[0], set[1], set[2], dest + n, sync_array);
    else shmem_sum_reduce(team, dest, source, n);
    for (size_t i = 0; i < n; i++) CHECK(dest[i] == element(size * (size - 1) / 2, size * i));
    shmem_sum_exscan(team, dest, source, n), shmem_sum_inscan(team, source, source, n);
    for (size_t i = 0; i < n; i++) CHECK(dest[i] == element(rank * (rank - 1) / 2, rank * i) && source[i] == dest[i] + element(rank, i));
    if (set[2]) shmem_barrier(set[0], set[1], set[2], sync_array), shmem_sync(set[0], set[1], set[2], sync_array);
    else shmem_sync(team);
  }
}

/* Roots run ahead of a slow PE, for longer than broadcasts may go unchecked. */
static void broadcasts(void) {
  for (int round = 0; round < 300; round++) {
    size_t n = round % 50 == 49 ? 11000 : round / 100 * 1500 + round % 3;
    int root = round / 70 % pes;
    if (me == pes - 1 && round % 100 == 0) usleep(20000);
    for (size_t i = 0; i < n; i++) source[i] = element(me, i + round);
    CHECK(shmem_broadcast(SHMEM_TEAM_WORLD, dest, source, n, root) == 0);
    for (size_t i = 0; i < n; i++) CHECK(dest[i] == element(root, i + round));
  }

  /* A source is only read, so it may lie in pages that cannot be written. A third of this one is too long for messages. */
  static const long constant[2 * MOST] = {1, [MOST] = 2, [2 * MOST - 1] = 3};
  for (int root = 0; root < pes; root++) {
    for (size_t i = 0; i < 2 * MOST; i++) dest[i] = -1;
    CHECK(shmem_broadcast(SHMEM_TEAM_WORLD, dest, constant, 2 * MOST, root) == 0);
    for (size_t i = 0; i < 2 * MOST; i++) CHECK(dest[i] == constant[i]);
  }
}

static void teams(void) {
  shmem_team_t odd, backwards, row, column, team;
  shmem_team_config_t config = {3}, read;
  shmem_ctx_t ctx;
  source = shmem_malloc(3 * MOST * pes * sizeof(long)), dest = shmem_malloc(3 * MOST * pes * sizeof(long));
  move(SHMEM_TEAM_WORLD, (int[]){0, 0, 0});
  move(SHMEM_TEAM_WORLD, (int[]){0, 0, pes});
  CHECK(shmem_team_split_strided(SHMEM_TEAM_WORLD, 1, 2, pes / 2, NULL, 0, &odd) == (pes > 1 ? 0 : -1));
  CHECK((odd != SHMEM_TEAM_INVALID) == me % 2 && shmem_team_my_pe(odd) == (me % 2 ? me / 2 : -1));
  if (me % 2) move(odd, (int[]){1, 1, pes / 2});

  CHECK(!shmem_team_split_strided(SHMEM_TEAM_WORLD, pes - 1, -1, pes, &config, SHMEM_TEAM_NUM_CONTEXTS, &backwards));
  CHECK(!shmem_team_get_config(backwards, SHMEM_TEAM_NUM_CONTEXTS, &read) && read.num_contexts == 3);
  CHECK(!shmem_team_create_ctx(backwards, 0, &ctx) && !shmem_ctx_get_team(ctx, &team) && team == backwards);
  static int owner;
  owner = me, shmem_barrier_all();
  CHECK(shmem_g(ctx, &owner, 0) == pes - 1 && shmem_team_translate_pe(backwards, 0, SHMEM_TEAM_WORLD) == pes - 1);
  CHECK(!shmem_team_split_2d(backwards, 2, NULL, 0, &row, NULL, 0, &column));
  CHECK(shmem_team_my_pe(row) == (pes - 1 - me) % 2 && shmem_team_my_pe(column) == (pes - 1 - me) / 2);
  move(column, (int[]){0, 0, 0});
  shmem_team_destroy(row), shmem_team_destroy(backwards), shmem_team_destroy(odd);

  for (int pe = 0; pe < pes; pe++) {
    int *mapped = shmem_ptr(&owner, pe), is_shared = shmem_team_translate_pe(SHMEM_TEAM_WORLD, pe, SHMEM_TEAM_SHARED) >= 0;
    CHECK(is_shared ? mapped && *mapped == pe : !mapped);
  }
}

static void operators(void) {
  static long double precise[100];
  static double _Complex turn;
  static unsigned char bits[3];
  static signed char least;
  for (int i = 0; i < 100; i++) precise[i] = me ? 1 : 0x1p60L;
  shmem_barrier(0, 0, pes, sync_array);
  turn = I, bits[0] = 1 << me, bits[1] = ~bits[0], bits[2] = 1, least = -me;
  shmem_sum_reduce(SHMEM_TEAM_WORLD, precise, precise, 100), shmem_prod_reduce(SHMEM_TEAM_WORLD, &turn, &turn, 1);
  shmem_or_reduce(SHMEM_TEAM_WORLD, bits, bits, 1), shmem_and_reduce(SHMEM_TEAM_WORLD, bits + 1, bits + 1, 1);
  shmem_xor_reduce(SHMEM_TEAM_WORLD, bits + 2, bits + 2, 1), shmem_min_reduce(SHMEM_TEAM_WORLD, &least, &least, 1);
  CHECK(precise[99] - 0x1p60L == pes - 1 && turn == ((double _Complex[]){1, I, -1, -I})[pes % 4]);
  CHECK(bits[0] == (1 << pes) - 1 && (bits[0] ^ bits[1]) == 255 && bits[2] == pes % 2 && least == 1 - pes);
}

static long sums[2][SHMEM_REDUCE_MIN_WRKDATA_SIZE + 2], syncs[2][SHMEM_SYNC_SIZE];

static void *reduce_beside_another(void *which) {
  long *own = sums[which != NULL];
  for (long round = 0; round < 200; round++) {
    own[0] = which ? round : -round;
    shmem_long_sum_to_all(own + 1, own, 1, 0, 0, pes, own + 2, syncs[which != NULL]);
    CHECK(own[1] == pes * own[0]);
  }
  return NULL;
}

/* Uses a new `pSync` in each round, and returns by how many KiB the peak of memory rose. */
static long use_workspaces(int rounds, size_t growth) {
  struct rusage before, after;
  getrusage(RUSAGE_SELF, &before);
  for (int round = 0; round < rounds; round++) {
    long *work = shmem_malloc((2 << 20) + round * growth);
    work[0] = round;
    shmem_long_sum_to_all(work + 1, work, 1, 0, 0, pes, work + 2, work + 100);
    CHECK(work[1] == pes * round);
    shmem_free(work);
  }
  getrusage(RUSAGE_SELF, &after);
  return after.ru_maxrss - before.ru_maxrss;
}

int main(int argc, char **argv) {
  CASE(threads) shmem_init_thread(SHMEM_THREAD_MULTIPLE, &argc);
  else CASE(operators) shmem_init_thread(getenv("PMI_RANK") && atoi(getenv("PMI_RANK")) ? SHMEM_THREAD_MULTIPLE : SHMEM_THREAD_SINGLE, &argc);
  else shmem_init();
  find_place();
  CASE(teams) teams();
  else CASE(broadcasts) source = shmem_malloc(8 * MOST), dest = shmem_malloc(16 * MOST), broadcasts();
  else CASE(operators) operators();
  else CASE(threads) {
    pthread_t thread;
    pthread_create(&thread, NULL, reduce_beside_another, sums);
    reduce_beside_another(NULL), pthread_join(thread, NULL);
    use_workspaces(6, 300000);
    CHECK(use_workspaces(2000, 0) < 8000);
  } else return 2;
  return done();
}
