// A kernel that uses every function of the header. Each PE runs it as one block, and counts what is wrong.
#include "lamellae_kernel.h"

using lamellae::region;
using lamellae::word;

// The words of `words` on each PE.
enum { FILLED, EMPTIED, PINGED, PING, ADDED, EXCHANGED, LOCK, LOCKED, FINISHED, WRONG, WORDS };

// `data` has three rows of `len` elements: what to send, what arrives, and what is read back.
extern "C" __global__ void ring(region<double> data, region<word> words, word me, word pes, word len, word rounds) {
    const int next = (me + 1) % pes, previous = (me + pes - 1) % pes;
    const word rank = threadIdx.x + blockDim.x * threadIdx.y, threads = blockDim.x * blockDim.y;
    double *sent = data.at(me), *arrived = sent + len, *back = arrived + len;
    word *mine = words.at(me), *first = words.at(0), wrong = !data.is_mapped(next) + data.is_mapped(pes);

    for (word round = 1; round <= rounds; round++) {
        // Each thread writes and checks other elements than it copies.
        for (word at = rank; at < len; at += threads) sent[len - 1 - at] = me * 1e6 + round * 1e3 + (len - 1 - at);
        lamellae::block::put_signal(data, next, len, sent, len, words, FILLED, round);
        lamellae::block::wait_until_at_least(mine + FILLED, round);
        lamellae::block::get(data, next, len, back, len);
        for (word at = threads - 1 - rank; at < len; at += threads) {
            wrong += (arrived[at] != previous * 1e6 + round * 1e3 + at) + (back[at] != sent[at]);
        }
        __syncthreads();
        if (rank == 0) lamellae::signal(words.at(previous) + EMPTIED, round);
        lamellae::block::wait_until_at_least(mine + EMPTIED, round);
    }

    lamellae::fetch_add(first + ADDED, 2);
    for (word guess = 0, seen; (seen = lamellae::compare_exchange(first + EXCHANGED, guess, guess + 3)) != guess;) {
        guess = seen;
    }
    if (rank == 0) {
        word ping = 70 + me, count = 0;
        lamellae::put_signal(words, next, PING, &ping, 1, words, PINGED, 5);
        wrong += lamellae::wait_until_at_least(mine + PINGED, 4) != 5;
        wrong += mine[PING] != 70u + previous;

        while (lamellae::swap(first + LOCK, 1) != 0) {}
        lamellae::fence();
        lamellae::get(words, 0, LOCKED, &count, 1);
        count++;
        lamellae::put(words, 0, LOCKED, &count, 1);
        lamellae::signal(first + LOCK, 0);
    }
    lamellae::signal_add(first + FINISHED, 1);
    lamellae::block::wait_until_at_least(first + FINISHED, pes * threads);
    wrong += (first[ADDED] != 2 * pes * threads) + (first[EXCHANGED] != 3 * pes * threads) + (first[LOCKED] != pes);
    lamellae::fetch_add(mine + WRONG, wrong);
}
