/* Extensions to OpenSHMEM, of which there are none. */
#include <shmem.h>
