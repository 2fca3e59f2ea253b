// C++'s overloads and std::complex, and a tool that replaces a routine.
#include <pshmem.h>
#include <shmemx.h>

#include <complex>

#include "check.h"

static int puts_seen;

extern "C" void shmem_long_p(long *dest, long value, int pe) {
  puts_seen++;
  pshmem_long_p(dest, value, pe);
}

int main() {
  static long flag;
  static std::complex<double> sum;
  shmem_init(), find_place();
  shmem_p(&flag, 4, next), shmem_wait_until(&flag, SHMEM_CMP_EQ, 4), shmem_sync(SHMEM_TEAM_WORLD);
  CHECK(puts_seen == 1 && shmem_atomic_fetch_add(SHMEM_CTX_DEFAULT, &flag, 1, next) == 4);
  sum = {1, -2};
  shmem_sum_reduce(SHMEM_TEAM_WORLD, &sum, &sum, 1), shmem_complexd_sum_reduce(SHMEM_TEAM_WORLD, &sum, &sum, 1);
  CHECK(sum == std::complex<double>(pes * pes, -2 * pes * pes));
  return done();
}
