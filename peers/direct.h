/* What the programs that call a network library directly have in common: two processes, a socket between them, and the
 * three kernels. The second process only serves. A program defines the functions declared here.
 * Prints "name value unit" lines. Usage: PROGRAM [SCALE]   (SCALE divides the round counts) */
#define _GNU_SOURCE
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { PUT_WORD, COUNTER, DONE, WORDS };

static int channel;

/* Connects to the other process, and returns this one's WORDS zeroed words. */
static volatile uint64_t *connect_peer(void);
static void progress(void);
/* Each of these is complete at the other process when it returns. */
static void put(int word, uint64_t value);
static uint64_t get(int word);
static uint64_t fetch_add(int word, uint64_t value);

static void check(int ok, const char *what) {
  if (ok) return;
  fprintf(stderr, "failed: %s\n", what);
  _exit(1);
}

/* Sends `len` bytes, and receives the other process's into the 4,096 at `theirs`. */
static void swap(const void *mine, size_t len, void *theirs) {
  check(send(channel, mine, len, 0) == (ssize_t)len && recv(channel, theirs, 4096, 0) > 0, "exchange");
}

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1e9 + t.tv_nsec;
}

#define TIME(name, ...)                              \
  do {                                               \
    double start = 0;                                \
    for (uint64_t i = 1; i <= all; i++) {            \
      if (i == all - n + 1) start = now();           \
      __VA_ARGS__;                                   \
    }                                                \
    printf("%s %.2f ns\n", name, (now() - start) / n); \
  } while (0)

int main(int argc, char **argv) {
  uint64_t n = 200000 / (argc > 1 ? atol(argv[1]) : 1), all = n + n / 10;
  int ends[2];
  check(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0, "socketpair");
  int serves = fork() == 0;
  channel = ends[serves], close(ends[!serves]), alarm(100);
  cpu_set_t core;
  CPU_ZERO(&core);
  CPU_SET(serves, &core);
  sched_setaffinity(0, sizeof core, &core);

  volatile uint64_t *words = connect_peer();
  if (serves) {
    char byte;
    while (!words[DONE]) progress();
    while (recv(channel, &byte, 1, MSG_DONTWAIT) < 0) progress();
    _exit(0);
  }
  TIME("put8", put(PUT_WORD, i));
  TIME("get8", check(get(PUT_WORD) == all, "get8"));
  TIME("fadd8", check(fetch_add(COUNTER, 1) == i - 1, "fadd8"));
  put(DONE, 1), close(channel), fflush(stdout), wait(0);
  _exit(0);
}
