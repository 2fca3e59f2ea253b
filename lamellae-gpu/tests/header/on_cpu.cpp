// Runs `ring.cu` on the CPU: three PEs, each a block of 2 x 2 threads.
#include <pthread.h>

#include <cstdio>
#include <thread>
#include <vector>

struct Dimensions {
    unsigned x, y, z;
};
static const Dimensions blockDim = {2, 2, 1};
static thread_local Dimensions threadIdx;
static thread_local pthread_barrier_t *barrier;

#define __device__
#define __global__
static void __syncthreads() { pthread_barrier_wait(barrier); }
static void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }

#include "ring.cu"

int main() {
    const word PES = 3, THREADS = 4, LEN = 37, ROUNDS = 20;
    static double cells[PES][3 * LEN];
    static word words[PES][WORDS];
    // The entry after the last PE's stands for a part that is not mapped.
    double *cell_parts[PES + 1] = {cells[0], cells[1], cells[2], nullptr};
    word *word_parts[PES] = {words[0], words[1], words[2]};
    pthread_barrier_t barriers[PES];
    std::vector<std::thread> threads;
    for (word pe = 0; pe < PES; pe++) {
        pthread_barrier_init(&barriers[pe], nullptr, THREADS);
        for (unsigned rank = 0; rank < THREADS; rank++) {
            threads.emplace_back([&, pe, rank] {
                threadIdx = {rank % 2, rank / 2, 0};
                barrier = &barriers[pe];
                ring({cell_parts}, {word_parts}, pe, PES, LEN, ROUNDS);
            });
        }
    }
    for (std::thread &thread : threads) thread.join();
    for (word *part : word_parts) std::printf("%llu rounds, %llu wrong\n", part[FILLED], part[WRONG]);
}
