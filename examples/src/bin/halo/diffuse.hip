// One step of the halo example. For AMD: hipcc --genco diffuse.hip -o diffuse.co
#ifdef __HIP__
#include <hip/hip_runtime.h>
#endif

typedef unsigned long long word;

// Stores to a neighbour's cell, and then to its signal, as `put_signal` in lamellae_kernel.h does.
__device__ static void send(double mean, double *cell, volatile word *signal, word value) {
    if (!cell) return;
    *cell = mean;
    __threadfence_system();
    *signal = value;
}

// An edge whose cell is null is left for the host to send.
extern "C" __global__ void diffuse(double *next, const double *now, word cells, double *left_cell, word *left_signal,
                                   double *right_cell, word *right_signal, word value) {
    word index = (word)blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= cells) return;
    double left = now[index], middle = now[index + 1], right = now[index + 2];
    double mean = ((left + right) + (middle + middle)) * 0.25;
    next[index + 1] = mean;
    if (index == 0) send(mean, left_cell, left_signal, value);
    if (index == cells - 1) send(mean, right_cell, right_signal, value);
}
