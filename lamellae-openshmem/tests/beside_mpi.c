/* Starts and ends MPI and OpenSHMEM in the order of its argument's letters: capitals start, and small ones end. */
#include <mpi.h>

#include "check.h"

static long arrived;

int main(int argc, char **argv) {
  for (const char *step = argv[argc - 1]; *step; step++) {
    int rank;
    if (*step == 'M') MPI_Init(NULL, NULL);
    if (*step == 'S') shmem_init(), find_place();
    if (*step == '-') {
      shmem_long_atomic_inc(&arrived, next), shmem_quiet(), MPI_Barrier(MPI_COMM_WORLD);
      CHECK(MPI_Comm_rank(MPI_COMM_WORLD, &rank) == MPI_SUCCESS && rank == me && arrived == 1);
    }
    if (*step == 'm') MPI_Finalize();
    if (*step == 's') shmem_finalize();
  }
  if (me == 0) puts("done");
}
