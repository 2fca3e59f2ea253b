/* The profiling interface: every routine under a second name, which a tool that replaces the first can call. */
#ifndef LAMELLAE_PSHMEM_H
#define LAMELLAE_PSHMEM_H

#include <shmem.h>

#ifdef __cplusplus
extern "C" {
#endif

@PROTOTYPES@

#ifdef __cplusplus
}
#endif

#endif
