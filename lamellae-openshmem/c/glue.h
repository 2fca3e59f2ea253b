/* What the generated routines call: the functions that the crate exports, and helpers for their arguments. */
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include <pshmem.h>

/* The routine that the program has called. */
struct call {
  const char *name;
  size_t name_len, size;
  uint64_t kind;
  bool is_signed;
  void (*combine)(void *left, const void *right, size_t bytes);
};

/* A strided transfer. */
struct blocks {
  const void *remote, *local;
  ptrdiff_t remote_stride, local_stride;
  size_t len, count;
};

/* A wait set. */
struct set {
  const void *words;
  size_t len;
  const int *status;
  int cmp;
  const void *values;
  size_t step;
  bool blocks;
};

typedef const struct call *Call;
typedef shmem_ctx_t Ctx;
typedef shmem_team_t Team;

int lamellae_init(int requested, bool counts, Call);
void lamellae_finalize(Call);
_Noreturn void lamellae_global_exit(int status);
void lamellae_load(void), lamellae_unload(void);
int lamellae_is_initialized(void), lamellae_thread_level(Call);
_Noreturn void lamellae_outside_job(Call);
extern int lamellae_place[2] __attribute__((visibility("hidden")));

void *lamellae_allocate(size_t count, size_t size, size_t align, bool is_zeroed, Call);
void *lamellae_reallocate(void *old, size_t size, Call);
void lamellae_free(void *address, Call);
void *lamellae_ptr(Team, const void *address, int pe, Call);
bool lamellae_is_symmetric(const void *address, Call);

Ctx lamellae_ctx_create(Team, Call);
Team lamellae_ctx_team(Ctx, Call);
void lamellae_ctx_destroy(Ctx, Call), lamellae_quiet(Ctx, Call), lamellae_fence(Ctx, Call);

typedef void Transfer(Ctx, void *dest, const void *source, size_t count, int pe, Call);
Transfer lamellae_put, lamellae_put_nbi, lamellae_put_signal, lamellae_put_signal_nbi, lamellae_get, lamellae_get_nbi;
typedef void Update(Ctx, void *dest, uint64_t bits, int pe, Call);
Update lamellae_p1, lamellae_p2, lamellae_p4, lamellae_p8;
typedef uint64_t Load(Ctx, const void *source, int pe, Call);
Load lamellae_g1, lamellae_g2, lamellae_g4, lamellae_g8;
void lamellae_strided(Ctx, const struct blocks *, bool is_put, int pe, Call);
void lamellae_signal(Ctx, uint64_t *word, uint64_t value, int how, int pe, Call);

typedef uint64_t Fetch(Ctx, const void *dest, uint64_t operand, uint64_t expected, int pe, Call);
typedef void FetchNbi(Ctx, const void *dest, uint64_t operand, uint64_t expected, int pe, Call, void *target);
#define ATOMIC(op)                                    \
  Update lamellae_##op##4, lamellae_##op##8;          \
  Fetch lamellae_fetch_##op##4, lamellae_fetch_##op##8; \
  FetchNbi lamellae_nbi_##op##4, lamellae_nbi_##op##8;
ATOMIC(load) ATOMIC(store) ATOMIC(exchange) ATOMIC(add) ATOMIC(and) ATOMIC(or) ATOMIC(xor)

uint64_t lamellae_wait_until(const void *word, int cmp, uint64_t value, Call);
uint64_t lamellae_signal_fetch(const uint64_t *word, Call);
bool lamellae_test(const void *word, int cmp, uint64_t value, Call), lamellae_all(const struct set *, Call);
size_t lamellae_any(const struct set *, Call), lamellae_some(const struct set *, size_t *indices, Call);

void lamellae_set_lock(long *, Call), lamellae_clear_lock(long *, Call);
bool lamellae_try_lock(long *, Call);

Team lamellae_active_set(int start, int log_stride, int size, const long *sync, Call);
int lamellae_split_strided(Team parent, const int triplet[3], int num_contexts, Team *made, Call);
int lamellae_split_2d(Team parent, int columns, const int num_contexts[2], Team *row, Team *column, Call);
void lamellae_team_destroy(Team, Call);
int lamellae_team_my_pe(Team, Call), lamellae_team_n_pes(Team, Call), lamellae_team_num_contexts(Team, Call);
int lamellae_team_translate(Team from, int pe, Team to, Call);

void lamellae_barrier(Team, Call), lamellae_sync(Team, Call);
void lamellae_broadcast(Team, void *dest, const void *source, size_t count, int root, bool includes_root, Call);
typedef void Collective(Team, void *dest, const void *source, size_t count, Call);
Collective lamellae_collect, lamellae_fcollect, lamellae_reduce;
void lamellae_alltoall(Team, void *dest, const void *source, const ptrdiff_t strides[2], size_t count, Call);
void lamellae_scan(Team, void *dest, const void *source, size_t count, bool is_exclusive, Call);

/* This PE's number or the job's size, which are negative before the first job. */
static inline int place(int which, Call call) {
  int number = __atomic_load_n(&lamellae_place[which], __ATOMIC_RELAXED);
  if (number < 0) lamellae_outside_job(call);
  return number;
}
#define MY_PE(call) place(0, call)
#define N_PES(call) place(1, call)

/* A value in the low bytes of a word, and back. */
#define BITS(value) ({ uint64_t bits = 0; memcpy(&bits, &(value), sizeof(value)); bits; })
#define VALUE(T, word) ({ uint64_t fetched = (word); T result; memcpy(&result, &fetched, sizeof result); result; })

#define ACTIVE_SET lamellae_active_set(PE_start, logPE_stride, PE_size, pSync, &call)
#define NUM_CONTEXTS(config, mask) ((config) && (mask) & SHMEM_TEAM_NUM_CONTEXTS ? (config)->num_contexts : 0)

/* Defines a reduction's operator. Its arrays may lie anywhere in a message. */
#define COMBINE(name, T, op)                                                             \
  static void name(void *restrict left, const void *restrict right, size_t bytes) {      \
    typedef T __attribute__((aligned(1), may_alias)) Element;                            \
    for (size_t i = 0; i < bytes / sizeof(T); i++) {                                     \
      T a = ((Element *)left)[i], b = ((const Element *)right)[i];                       \
      ((Element *)left)[i] = op;                                                         \
    }                                                                                    \
  }

/* Even in a static library, these run before the program's own constructors and after its destructors. */
__attribute__((constructor(101))) static void load(void) {
  lamellae_load();
  /* A launcher's pipe would hold a PE's output back, and lose it if the job failed. A program may still choose otherwise. */
  setvbuf(stdout, NULL, _IOLBF, 0);
}

__attribute__((destructor(101))) static void unload(void) { lamellae_unload(); }
