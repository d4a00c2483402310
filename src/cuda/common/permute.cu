// Layouts, with a thread to each byte that is written. It finds its entries by the index formulas.
#include "cuda/common/planes.h"
#include "runtime/permutation.h"

constexpr int THREADS = 256;

INLINE uint32_t entry_for(const permutation &job, int64_t expert, int64_t line, int64_t entry) {
    const side &from = job.from;
    place at = place_of(&job.to, line, entry);
    if (at.row >= from.size.row || at.column >= from.size.column) return job.fill;
    int64_t offset = offset_of(&from, at);
    return load_entry(from.data + expert * from.expert_bytes + offset / 8, (from.bits + 7) / 8) >>
           offset % 8;
}

// Both sides are compact.
static KERNEL(THREADS, 1) permute_bytes(PARAMETER permutation job) {
    const side &to = job.to;
    int64_t index = global_thread(THREADS), expert = index / to.expert_bytes;
    if (expert >= job.experts) return;
    int64_t line = index % to.expert_bytes / to.line_bytes, byte = index % to.line_bytes;
    uint32_t value = entry_for(job, expert, line, byte * 8 / to.bits);
    if (job.from.bits == 4 || to.bits == 4) value &= 15;
    if (to.bits == 4) value |= entry_for(job, expert, line, 2 * byte + 1) << 4;
    to.data[index] = (uint8_t)(to.bits == 16 ? value >> byte % 2 * 8 : value);
}

nib_status nib_cuda_permute(nib_context *context, const permutation *job) {
    queue work = open_queue(context);
    launch(work, permute_bytes, threads_for(job->experts * job->to.expert_bytes, THREADS), *job);
    return close_queue(work);
}
