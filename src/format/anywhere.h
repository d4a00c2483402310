// ANYWHERE marks a small function that both the host and a GPU kernel may call. A FOLDABLE one may
// also run as C++ is compiled, which is how the GPU's kernels are derived from the descriptors.
#ifndef NIB_FORMAT_ANYWHERE_H
#define NIB_FORMAT_ANYWHERE_H

#ifdef __CUDACC__
#define ANYWHERE static inline __host__ __device__
#else
#define ANYWHERE static inline
#endif

#ifdef __cplusplus
#define FOLDABLE ANYWHERE constexpr
#define FOLDABLE_DATA constexpr
#else
#define FOLDABLE ANYWHERE __attribute__((always_inline))
#define FOLDABLE_DATA const
#endif

#endif
