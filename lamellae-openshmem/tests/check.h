/* What the test programs share. Each runs the case that its first argument names, and PE 0 prints "done" at its end. */
#include <shmem.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition)                                                                      \
  do {                                                                                        \
    if (!(condition)) {                                                                       \
      fprintf(stderr, "PE %d: %s:%d: %s\n", shmem_my_pe(), __FILE__, __LINE__, #condition);   \
      shmem_global_exit(9);                                                                   \
    }                                                                                         \
  } while (0)

#define CASE(name) if (!strcmp(argv[1], #name))

static int me, pes, next, previous;

static inline void find_place(void) {
  me = shmem_my_pe(), pes = shmem_n_pes();
  next = (me + 1) % pes, previous = (me + pes - 1) % pes;
}

static inline int done(void) {
  shmem_finalize();
  if (me == 0) puts("done");
  return 0;
}
