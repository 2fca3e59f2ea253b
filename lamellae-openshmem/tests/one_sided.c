/* Puts, gets, atomics, signals, waits, contexts and locks: each on the heap and on a static, through the generic names. */
#include <limits.h>
#include <malloc.h>
#include <pthread.h>
#include <unistd.h>

#include "check.h"

enum { N = 40 };

#define TRANSFERS(T, heap)                                                                   \
  do {                                                                                       \
    static T fixed[4 * N];                                                                   \
    T *far = heap ? shmem_calloc(4 * N, sizeof(T)) : fixed, mine[N], got[2 * N] = {0};       \
    for (int i = 0; i < N; i++) mine[i] = (T)(me + i + 1);                                   \
    shmem_put(far, mine, N / 2, next);                                                       \
    shmem_put_nbi(ctx, far + N / 2, mine + N / 2, N / 2 - 1, next);                          \
    shmem_p(far + N - 1, mine[N - 1], next);                                                 \
    shmem_iput(ctx, far + N, mine, 3, 2, N / 2, next);                                       \
    shmem_ibput(far + 3 * N, mine, 5, 4, 3, 2, next);                                        \
    shmem_ctx_quiet(ctx), shmem_barrier_all();                                               \
    for (int i = 0; i < N; i++) CHECK(far[i] == (T)(previous + i + 1));                      \
    for (int i = 0; i < 2 * N; i++)                                                          \
      CHECK(far[N + i] == (T)(i % 3 || i >= 3 * N / 2 ? 0 : previous + i / 3 * 2 + 1));      \
    CHECK(far[3 * N + 3] == 0 && far[3 * N + 7] == (T)(previous + 7));                       \
    CHECK(shmem_g((const T *)far + 5, next) == mine[5] && shmem_g(ctx, far, next) == *mine); \
    shmem_get(got, far, N, next), shmem_get_nbi(got + N, far, N, next), shmem_quiet();       \
    for (int i = 0; i < 2 * N; i++) CHECK(got[i] == mine[i % N]);                            \
    shmem_iget(got, far + 1, 2, 3, 4, next), shmem_ibget(ctx, got + N, far, 2, 7, 2, 3, next); \
    CHECK(got[6] == mine[10] && got[7] == mine[7] && got[N + 5] == mine[15]);                \
    shmem_barrier_all();                                                                     \
    memset(fixed, 0, sizeof fixed), shmem_free(heap ? far : NULL);                           \
  } while (0)

static void transfers(shmem_ctx_t ctx) {
  for (int heap = 0; heap < 2; heap++) {
    TRANSFERS(char, heap);
    TRANSFERS(unsigned short, heap);
    TRANSFERS(float, heap);
    TRANSFERS(int64_t, heap);
    TRANSFERS(long double, heap);
  }
  static const long constants[] = {7, 8};
  static const struct { int *address, number; } mixed = {&me, 9};
  CHECK(shmem_long_g(constants + 1, next) == 8 && shmem_g(&mixed.number, next) == 9);
  CHECK(shmem_addr_accessible(constants, next));
  shmem_putmem(NULL, NULL, 0, next), shmem_iget128(NULL, NULL, 1, 1, 0, next);

  size_t len = (3 << 20) + 1;
  unsigned char *far = shmem_malloc(len + 1), *near = malloc(len);
  for (size_t i = 0; i < len; i++) near[i] = i % 251 + me;
  shmem_putmem_nbi(far + 1, near, len, next), shmem_barrier_all();
  shmem_getmem_nbi(near, far + 1, len, me), shmem_pe_quiet(&me, 1);
  for (size_t i = 0; i < len; i++) CHECK(near[i] == (unsigned char)(i % 251 + previous));
}

#define ATOMICS(T)                                                                          \
  do {                                                                                      \
    static T word[4];                                                                       \
    T tickets[2000], bit = (T)1 << me, old;                                                 \
    for (int i = 0; i < 2000; i++) shmem_atomic_fetch_inc_nbi(ctx, tickets + i, word, 0);   \
    shmem_atomic_add(word + 1, (T)-3, 0), shmem_atomic_or(ctx, word + 2, bit, 0);           \
    shmem_atomic_set(word + 3, (T)-1 - me, next);                                           \
    shmem_ctx_quiet(ctx), shmem_barrier_all();                                              \
    static long sum[2];                                                                     \
    for (int i = 0; i < 2000; i++) sum[0] += tickets[i];                                    \
    shmem_long_sum_reduce(SHMEM_TEAM_WORLD, sum + 1, sum, 1);                               \
    CHECK(sum[1] == 1000L * pes * (2000L * pes - 1));                                       \
    CHECK(shmem_atomic_fetch(word + 1, 0) == (T)(-3 * pes));                                \
    CHECK(shmem_atomic_fetch_xor(word + 2, 0, 0) == ((T)1 << pes) - 1);                     \
    CHECK(shmem_atomic_compare_swap(word + 3, 5, 6, next) == (T)-1 - me);                   \
    CHECK(shmem_atomic_compare_swap(word + 3, (T)-1 - me, 6, next) == (T)-1 - me);          \
    CHECK(shmem_atomic_fetch_and(word + 3, 3, next) == 6);                                  \
    shmem_atomic_swap_nbi(&old, word + 3, 0, next), shmem_barrier_all();                    \
    CHECK(old == 2);                                                                        \
  } while (0)

static void atomics(shmem_ctx_t ctx) {
  ATOMICS(int32_t);
  ATOMICS(unsigned long);
  static double real;
  static long counter, fetched;
  for (long round = 0; round < 20; round++) {
    shmem_atomic_fetch_inc_nbi(&fetched, &counter, next);
    if (me % 2) shmem_barrier_all();
    else shmem_quiet(), shmem_sync_all();
    CHECK(shmem_g(&fetched, next) == round);
    shmem_sync_all();
  }
  static int old_style;
  shmem_atomic_set(&real, -0.5, next), shmem_fence();
  CHECK(shmem_swap(&real, 2.0, next) == -0.5 && shmem_double_fetch(&real, next) == 2.0);
  CHECK(shmem_finc(&old_style, next) == 0 && shmem_int_fadd(&old_style, -4, next) == 1);
  CHECK(shmem_cswap(&old_style, -3, 0, next) == -3);
}

static void waits(void) {
  static uint64_t signal;
  long *data = shmem_calloc(1000, sizeof(long)), mine[1000];
  for (long round = 1; round <= 50; round++) {
    for (int i = 0; i < 1000; i++) mine[i] = round;
    if (round % 2) shmem_put_signal(data, mine, 1000, &signal, round, SHMEM_SIGNAL_SET, next);
    else shmem_put64_signal_nbi(data, mine, 1000, &signal, 1, SHMEM_SIGNAL_ADD, next);
    CHECK(shmem_signal_wait_until(&signal, SHMEM_CMP_GE, round) == (uint64_t)round);
    CHECK(data[0] == round && data[999] == round);
    shmem_barrier_all();
  }
  shmem_signal_add(&signal, 2, next);
  while (shmem_signal_fetch(&signal) != 52) {}

  static short small;
  static unsigned large;
  shmem_p(&small, -2, next), shmem_atomic_set(&large, UINT_MAX, next);
  shmem_wait_until(&small, SHMEM_CMP_LT, 0), shmem_wait_until(&large, SHMEM_CMP_GT, 1);
  const int cmps[] = {SHMEM_CMP_LT, SHMEM_CMP_LE, SHMEM_CMP_EQ, SHMEM_CMP_NE, SHMEM_CMP_GE, SHMEM_CMP_GT};
  for (short value = -3; value <= 1; value++) {
    int expected[] = {-2 < value, -2 <= value, -2 == value, -2 != value, -2 >= value, -2 > value};
    for (int i = 0; i < 6; i++) CHECK(shmem_test(&small, cmps[i], value) == expected[i]);
  }

  static int flags[4];
  int status[] = {0, 1, 0, 0}, none[] = {1, 1, 1, 1}, values[] = {-1, 9, 0, 3}, seen = 0;
  size_t indices[4];
  shmem_atomic_set(flags, -1, next), shmem_atomic_set(flags + 3, 3, next);
  shmem_wait_until_all_vector(flags, 4, status, SHMEM_CMP_EQ, values);
  CHECK(shmem_wait_until_some(flags, 4, indices, status, SHMEM_CMP_GE, 0) == 2 && indices[0] + indices[1] == 5);
  for (int i = 0; i < 200; i++) seen |= 1 << shmem_wait_until_any(flags, 4, NULL, SHMEM_CMP_NE, 0);
  CHECK(seen == 9 && !shmem_test_all(flags, 4, NULL, SHMEM_CMP_EQ, 0) && shmem_test_all(flags, 4, none, SHMEM_CMP_EQ, 7));
  CHECK(shmem_wait_until_any(flags, 4, none, SHMEM_CMP_EQ, 7) == SIZE_MAX);
  CHECK(shmem_test_any(flags, 4, NULL, SHMEM_CMP_EQ, 7) == SIZE_MAX);
  CHECK(shmem_wait_until_some(flags, 0, indices, NULL, SHMEM_CMP_EQ, 7) == 0);
}

static long lock, guarded, counted;

static void *contend(void *unused) {
  shmem_ctx_t ctx;
  CHECK(shmem_ctx_create(SHMEM_CTX_PRIVATE, &ctx) == 0);
  for (int i = 0; i < 40; i++) {
    if (i % 4 || shmem_test_lock(&lock)) shmem_set_lock(&lock);
    shmem_long_p(&guarded, shmem_long_g(&guarded, pes - 1) + 1, pes - 1);
    shmem_clear_lock(&lock);
    shmem_atomic_inc(i % 2 ? ctx : SHMEM_CTX_DEFAULT, &counted, next);
  }
  shmem_ctx_destroy(ctx);
  return unused;
}

static void threads(void) {
  pthread_t threads[3];
  for (int i = 0; i < 3; i++) pthread_create(threads + i, NULL, contend, NULL);
  for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
  shmem_barrier_all();
  CHECK(shmem_long_g(&guarded, pes - 1) == 120 * pes && counted == 120 && lock == 0);

  shmem_ctx_t many[200];
  for (int i = 0; i < 200; i++) CHECK(shmem_ctx_create(0, many + i) == 0);
  shmem_barrier_all();
  for (int i = 0; i < 200; i++) shmem_atomic_inc(many[i], &counted, next), shmem_ctx_destroy(many[i]);
  shmem_sync_all();
  CHECK(counted == 320);
}

static long polled, left;
static pthread_key_t key;

static void *poll_for_ever(void *unused) {
  for (;;) shmem_long_atomic_fetch(&polled, next), pthread_testcancel();
  return unused;
}

static void leave(void *unused) {
  (void)unused;
  shmem_set_lock(&lock), shmem_long_atomic_inc(&left, next), shmem_clear_lock(&lock);
}

static void *only_leave(void *unused) { return pthread_setspecific(key, &key), unused; }

/* Threads that are cancelled, and ones whose first call comes from the destructor of a key. */
static void leavers(void) {
  pthread_t thread;
  for (int i = 0; i < 5; i++)
    pthread_create(&thread, NULL, poll_for_ever, NULL), usleep(5000), pthread_cancel(thread), pthread_join(thread, NULL);
  pthread_key_create(&key, leave);
  size_t before = 0;
  for (int i = 0; i < 400; i++) {
    if (i == 100) before = mallinfo2().uordblks;
    pthread_create(&thread, NULL, only_leave, NULL), pthread_join(thread, NULL);
  }
  CHECK(mallinfo2().uordblks < before + 300 * 600);
  shmem_barrier_all();
  CHECK(left == 400);
}

int main(int argc, char **argv) {
  int level;
  shmem_ctx_t ctx;
  CHECK(shmem_init_thread(SHMEM_THREAD_MULTIPLE, &level) == 0 && level == SHMEM_THREAD_MULTIPLE);
  find_place();
  CHECK(argc == 2 && shmem_ctx_create(0, &ctx) == 0);
  CASE(transfers) transfers(ctx);
  else CASE(atomics) atomics(ctx);
  else CASE(waits) waits();
  else CASE(threads) threads();
  else CASE(leavers) leavers();
  else return 2;
  return done();
}
