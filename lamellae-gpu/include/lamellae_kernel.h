// Puts, gets, atomics and signals on the mapped parts of Lamellae's device regions, from inside a kernel.
//
// It is C++11 for CUDA (compute capability 6.0 or later) and HIP, and includes nothing under NVRTC or HIPRTC.
// No index is checked. Atomics between two devices need a link that carries them, such as NVLink or xGMI.
#ifndef LAMELLAE_KERNEL_H
#define LAMELLAE_KERNEL_H

#if defined(__HIP__) && !defined(__HIPCC_RTC__)
#include <hip/hip_runtime.h>
#endif

namespace lamellae {

// The type of signals and atomics: Rust's `u64`.
typedef unsigned long long word;

// A device region as a kernel sees it, passed as one 8-byte argument: the address of a table in device memory. Entry
// `pe` of the table is `region.at(pe).device_ptr()`, or 0 if that is `None`.
template <class T> struct region {
    T *const *parts;

    __device__ bool is_mapped(int pe) const { return parts[pe] != nullptr; }

    // The part of `pe`, which must be mapped.
    __device__ T *at(int pe) const { return parts[pe]; }
};

// Makes this thread's earlier writes visible, on every device, before its later ones.
__device__ inline void fence() { __threadfence_system(); }

// Atomics on a word of any mapped part. Those that update it return its old value. They order nothing else.
#if defined(__CUDACC__) && !defined(__HIP__)
__device__ inline word load(const word *at) { return *static_cast<const volatile word *>(at); }
__device__ inline void store(word *at, word value) { *static_cast<volatile word *>(at) = value; }
__device__ inline word swap(word *at, word value) { return atomicExch_system(at, value); }
__device__ inline word fetch_add(word *at, word value) { return atomicAdd_system(at, value); }
__device__ inline word compare_exchange(word *at, word expected, word value) {
    return atomicCAS_system(at, expected, value);
}
#else
// On AMD devices these have the scope of the whole system.
__device__ inline word load(const word *at) { return __atomic_load_n(at, __ATOMIC_RELAXED); }
__device__ inline void store(word *at, word value) { __atomic_store_n(at, value, __ATOMIC_RELAXED); }
__device__ inline word swap(word *at, word value) { return __atomic_exchange_n(at, value, __ATOMIC_RELAXED); }
__device__ inline word fetch_add(word *at, word value) { return __atomic_fetch_add(at, value, __ATOMIC_RELAXED); }
__device__ inline word compare_exchange(word *at, word expected, word value) {
    __atomic_compare_exchange_n(at, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
    return expected;
}
#endif

// Stores `value` to a word, after this thread's earlier puts.
__device__ inline void signal(word *at, word value) {
    fence();
    store(at, value);
}

// Adds `value` to a word, after this thread's earlier puts.
__device__ inline void signal_add(word *at, word value) {
    fence();
    fetch_add(at, value);
}

// Spins until a word is at least `least`, and returns what it saw. The data that came before the signal is then visible.
// The signal must not depend on work that this kernel keeps from running, such as a block that is not yet resident.
__device__ inline word wait_until_at_least(const word *at, word least) {
    word seen = load(at);
    while (seen < least) seen = load(at);
    fence();
    return seen;
}

namespace detail {

template <class T> __device__ inline void copy(T *target, const T *source, word count, word first, word step) {
    for (word index = first; index < count; index += step) target[index] = source[index];
}

__device__ inline unsigned rank() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }

// It starts with a barrier too, so that the source may be the work of the block's other threads.
template <class T> __device__ inline void copy_together(T *target, const T *source, word count) {
    __syncthreads();
    copy(target, source, count, rank(), blockDim.x * blockDim.y * blockDim.z);
    fence();
    __syncthreads();
}

} // namespace detail

// Copies `count` elements to the part of `pe`, from `index` on.
template <class T> __device__ inline void put(region<T> target, int pe, word index, const T *source, word count) {
    detail::copy(target.at(pe) + index, source, count, 0, 1);
}

// Copies `count` elements from the part of `pe`, from `index` on.
template <class T> __device__ inline void get(region<T> source, int pe, word index, T *target, word count) {
    detail::copy(target, source.at(pe) + index, count, 0, 1);
}

// A put, and then a signal to the same PE.
template <class T>
__device__ inline void put_signal(region<T> target, int pe, word index, const T *source, word count,
                                  region<word> signals, word signal_index, word value) {
    put(target, pe, index, source, count);
    signal(signals.at(pe) + signal_index, value);
}

// The same operations, shared among the threads of a block. All of them must call, with the same arguments.
namespace block {

template <class T> __device__ inline void put(region<T> target, int pe, word index, const T *source, word count) {
    detail::copy_together(target.at(pe) + index, source, count);
}

template <class T> __device__ inline void get(region<T> source, int pe, word index, T *target, word count) {
    detail::copy_together(target, source.at(pe) + index, count);
}

template <class T>
__device__ inline void put_signal(region<T> target, int pe, word index, const T *source, word count,
                                  region<word> signals, word signal_index, word value) {
    block::put(target, pe, index, source, count);
    if (detail::rank() == 0) lamellae::signal(signals.at(pe) + signal_index, value);
}

__device__ inline void wait_until_at_least(const word *at, word least) {
    if (detail::rank() == 0) lamellae::wait_until_at_least(at, least);
    __syncthreads();
}

} // namespace block
} // namespace lamellae

#endif
