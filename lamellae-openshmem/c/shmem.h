/* OpenSHMEM 1.5, with all that it deprecates and the routines of 1.6, on the Lamellae runtime. */
#ifndef LAMELLAE_SHMEM_H
#define LAMELLAE_SHMEM_H

#include <stddef.h>
#include <stdint.h>

#define SHMEM_MAJOR_VERSION 1
#define SHMEM_MINOR_VERSION 5
#define SHMEM_MAX_NAME_LEN 256
#define SHMEM_VENDOR_STRING "Lamellae"

#define SHMEM_THREAD_SINGLE 0
#define SHMEM_THREAD_FUNNELED 1
#define SHMEM_THREAD_SERIALIZED 2
#define SHMEM_THREAD_MULTIPLE 3

#define SHMEM_CMP_LT 1
#define SHMEM_CMP_EQ 2
#define SHMEM_CMP_LE 3
#define SHMEM_CMP_GT 4
#define SHMEM_CMP_NE 5
#define SHMEM_CMP_GE 6

#define SHMEM_SIGNAL_SET 0
#define SHMEM_SIGNAL_ADD 1

#define SHMEM_MALLOC_ATOMICS_REMOTE 1L
#define SHMEM_MALLOC_SIGNAL_REMOTE 2L

typedef struct lamellae_ctx *shmem_ctx_t;
#define SHMEM_CTX_INVALID ((shmem_ctx_t)0)
#define SHMEM_CTX_DEFAULT ((shmem_ctx_t)1)
#define SHMEM_CTX_SERIALIZED 1L
#define SHMEM_CTX_PRIVATE 2L
#define SHMEM_CTX_NOSTORE 4L

typedef struct { size_t total_ops; } shmem_ctx_session_config_t;
#define SHMEM_CTX_SESSION_BATCH 1L
#define SHMEM_CTX_SESSION_TOTAL_OPS 1L

typedef struct lamellae_team *shmem_team_t;
#define SHMEM_TEAM_INVALID ((shmem_team_t)0)
#define SHMEM_TEAM_WORLD ((shmem_team_t)1)
#define SHMEM_TEAM_SHARED ((shmem_team_t)2)

typedef struct { int num_contexts; } shmem_team_config_t;
#define SHMEM_TEAM_NUM_CONTEXTS 1L

/* The work arrays of active sets are never read or written. */
#define SHMEM_SYNC_VALUE 0L
#define SHMEM_SYNC_SIZE 8
#define SHMEM_ALLTOALL_SYNC_SIZE SHMEM_SYNC_SIZE
#define SHMEM_ALLTOALLS_SYNC_SIZE SHMEM_SYNC_SIZE
#define SHMEM_BARRIER_SYNC_SIZE SHMEM_SYNC_SIZE
#define SHMEM_BCAST_SYNC_SIZE SHMEM_SYNC_SIZE
#define SHMEM_COLLECT_SYNC_SIZE SHMEM_SYNC_SIZE
#define SHMEM_REDUCE_SYNC_SIZE SHMEM_SYNC_SIZE
#define SHMEM_REDUCE_MIN_WRKDATA_SIZE 8

@OLD_CONSTANTS@

/* shmem4py takes a library that it does not know to lack these, and then defines them a second time. */
#ifdef Py_PYTHON_H
@PYTHON_FEATURES@
#endif

/* With GCC, a call then skips the procedure linkage table. */
#if defined(__GNUC__) && __GNUC__ >= 6 && !defined(__clang__) && defined(__x86_64__)
#define LAMELLAE_ROUTINE __attribute__((noplt))
#else
#define LAMELLAE_ROUTINE
#endif
#ifdef __GNUC__
#define LAMELLAE_NORETURN __attribute__((noreturn))
#define LAMELLAE_PURE __attribute__((pure))
#define LAMELLAE_EXTENSION __extension__
#else
#define LAMELLAE_NORETURN
#define LAMELLAE_PURE
#define LAMELLAE_EXTENSION
#endif

#ifdef __cplusplus
extern "C" {
#endif

@PROTOTYPES@

#ifdef __cplusplus
}

extern "C++" {
@OVERLOADS@
inline int shmem_sync(shmem_team_t team) { return shmem_team_sync(team); }
}

#elif defined(__STDC_VERSION__) && __STDC_VERSION__ >= 201112L

#define LAMELLAE_FIRST(first, ...) first
#define LAMELLAE_SECOND(first, second, ...) second

/* Picks among TYPES by the first array, which may come after a handle. */
#define LAMELLAE_BY_TYPE(TYPES, form, ...)                                                \
  _Generic(*_Generic((LAMELLAE_FIRST(__VA_ARGS__, 0)),                                    \
                     shmem_ctx_t: (LAMELLAE_SECOND(__VA_ARGS__, 0)),                      \
                     shmem_team_t: (LAMELLAE_SECOND(__VA_ARGS__, 0)),                     \
                     default: (LAMELLAE_FIRST(__VA_ARGS__, 0))), TYPES(form))

/* The same, for a routine that may be given a context. */
#define LAMELLAE_BY_CTX(TYPES, ...)                                                       \
  _Generic((LAMELLAE_FIRST(__VA_ARGS__, 0)),                                              \
           shmem_ctx_t: LAMELLAE_BY_TYPE(TYPES, ctx_, __VA_ARGS__),                       \
           default: LAMELLAE_BY_TYPE(TYPES, , __VA_ARGS__))

@GENERICS@

#define shmem_sync(...) \
  _Generic((LAMELLAE_FIRST(__VA_ARGS__, 0)), shmem_team_t: shmem_team_sync, default: shmem_sync)(__VA_ARGS__)

#endif

#endif
