/* The heap, the executable's globals, and the ways in which a program starts and ends. */
#include <mpp/shmem.h>
#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

static long initialised = 7, sparse[1 << 24];

static void heap(void) {
  enum { BLOCKS = 200 };
  unsigned char *blocks[BLOCKS] = {0};
  size_t lens[BLOCKS] = {0};
  unsigned seed = 1;
  for (int round = 0; round < 600; round++) {
    int at = rand_r(&seed) % BLOCKS;
    size_t len = rand_r(&seed) % (round % 50 ? 3000 : 3000000) + 1, align = (size_t)8 << rand_r(&seed) % 18;
    if (blocks[at] && round % 2) {
      blocks[at] = shmem_realloc(blocks[at], len);
      CHECK(blocks[at][(len < lens[at] ? len : lens[at]) - 1] == at);
    } else {
      shmem_free(blocks[at]);
      blocks[at] = round % 3 ? shmem_calloc(len, 1) : shmem_align(align, len);
      CHECK(round % 3 ? !blocks[at][0] && !blocks[at][len - 1] : (uintptr_t)blocks[at] % align == 0);
    }
    memset(blocks[at], at, lens[at] = len), shmem_sync_all();
    CHECK(shmem_uchar_g(blocks[at] + len - 1, next) == at);
  }
  for (int at = 0; at < BLOCKS; at++) CHECK(!blocks[at] || (blocks[at][0] == at && blocks[at][lens[at] - 1] == at));
  unsigned char *growing = shmem_calloc(4096, 1);
  int moves = 0;
  for (size_t pages = 1; pages < 500; pages++) {
    uintptr_t old = (uintptr_t)growing;
    growing = shmem_realloc(growing, 4096 * (pages + 1));
    growing[4096 * pages] = pages, moves += (uintptr_t)growing != old;
    CHECK(growing[4096 * (pages / 2)] == (unsigned char)(pages / 2));
  }
  CHECK(moves < 40);
  CHECK(!shmem_malloc(0) && !shmem_malloc(SIZE_MAX) && !shmem_calloc(SIZE_MAX / 2, 4));
  CHECK(!shmem_align(0, 100) && !shmem_align(24, 100));
  CHECK(!shmem_realloc(blocks[1], (size_t)1 << 50) && shmem_addr_accessible(blocks[1], next));
  CHECK(!shmem_addr_accessible(&seed, next) && !shmem_ptr(&seed, next) && shmem_ptr(sparse, me) == sparse);
}

static volatile long ticks;
static volatile int stops;

static void *tick(void *count) {
  sigset_t all;
  sigfillset(&all), pthread_sigmask(SIG_SETMASK, &all, NULL);
  while (!stops) ticks++, ++*(long *)count;
  return NULL;
}

static void in_child(void) { initialised = -1; }

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, in_child); }

/* Globals keep their values, and every write of another thread, as they become symmetric and cease to be. */
static int globals(void) {
  long count = 0;
  pthread_t thread;
  pthread_create(&thread, NULL, tick, &count);
  sparse[12345] = 5;
  shmem_init(), find_place();
  CHECK(initialised == 7 && shmem_long_g(sparse + 12345, next) == 5);
  shmem_long_p(sparse + 999999, me + 1, next), shmem_barrier_all();

  int status;
  pid_t child = fork();
  if (child == 0) shmem_finalize(), exit(sparse[999999]++ == previous + 1 && initialised == -1 ? 0 : 1);
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  CHECK(initialised == 7 && shmem_long_g(sparse + 999999, next) == me + 1);
  /* A network card may need all of their pages. */
  struct rusage usage;
  CHECK(getenv("TEST_NETWORK") || (!getrusage(RUSAGE_SELF, &usage) && (size_t)usage.ru_maxrss < sizeof sparse / 2048));
  shmem_finalize();
  stops = 1, pthread_join(thread, NULL);
  CHECK(ticks == count && initialised == 7 && sparse[999999] == previous + 1);
  return done();
}

static int again(void) {
  int is_initialized;
  for (int job = 1; job <= 2; job++) {
    shmem_init(), shmem_init(), find_place();
    shmem_long_atomic_inc(sparse, next), shmem_finalize();
    shmem_query_initialized(&is_initialized);
    CHECK(is_initialized && sparse[0] == job && shmem_malloc(8));
    shmem_finalize(), shmem_query_initialized(&is_initialized);
    CHECK(!is_initialized);
  }
  return done();
}

static void goodbye(void) { puts("an exit handler ran"), shmem_barrier_all(), shmem_finalize(); }

static void last_words(void) {
  shmem_long_p(sparse, 1, next), shmem_barrier_all();
  CHECK(sparse[0] == 1);
  done();
}

static void *hold_a_stream(void *unused) {
  int ends[2];
  if (pipe(ends) == 0) fgetc(fdopen(ends[0], "r"));
  return unused;
}

int main(int argc, char **argv) {
  CASE(globals) return globals();
  CASE(again) return again();
  CASE(start_pes) {
    start_pes(0), start_pes(0);
    if (_my_pe() == _num_pes() - 1 && shmalloc(0) == NULL) puts("done");
    return 0;
  }
  CASE(at_exit) return atexit(last_words), shmem_init(), find_place(), 0;
  CASE(global_exit) {
    atexit(goodbye), shmem_init(), find_place();
    FILE *log = fdopen(dup(1), "w");
    pthread_t reader;
    pthread_create(&reader, NULL, hold_a_stream, NULL);
    fprintf(me % 2 ? stdout : log, "unfinished line of PE %d;", me), shmem_barrier_all();
    if (me == pes - 1) shmem_global_exit(atoi(argv[argc - 1]));
    if (me == 0) shmem_barrier_all();
    for (;;) {}
  }
  shmem_init(), find_place();
  CASE(heap) heap();
  else CASE(signals) {
    sigset_t wanted;
    sigemptyset(&wanted), sigaddset(&wanted, SIGUSR1), sigprocmask(SIG_BLOCK, &wanted, NULL);
    kill(getpid(), SIGUSR1), shmem_barrier_all();
    CHECK(sigwaitinfo(&wanted, NULL) == SIGUSR1);
  } else return 2;
  return done();
}
