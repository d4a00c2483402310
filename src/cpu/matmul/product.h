// Multiplies batches of rows by a packed weight. A dense product has one expert, so both it and
// the expert products are schedules over this.
#ifndef NIB_CPU_MATMUL_PRODUCT_H
#define NIB_CPU_MATMUL_PRODUCT_H

#include "cpu/tiers/tier.h"
#include "runtime/arena.h"

// Some rows of a row block that meet one expert.
struct batch {
    int64_t expert, first_row, rows;
};

// The rows that are prepared and then multiplied together: few enough to stay in cache.
struct row_block {
    struct batch *batches;
    int64_t batch_count, rows, room;
    const int32_t *x_rows, *y_rows; // where its rows lie in x and y; NULL if they are in order
};

// Rows that are each prepared as a tile of their own, to be copied into others.
struct lone_rows {
    enum form form;
    bool widens;
    uint8_t *prepared;
};

// The tokens of a chunk, prepared once for all their experts. Tall batches may take another form.
struct prepared_tokens {
    int64_t slots; // that have an expert
    int count;     // of `kinds`, so far
    struct lone_rows kinds[2];
    struct row_state *states;
    float *outliers;
};

// Scratch for any row block of up to so many rows.
struct workspace {
    uint8_t *prepared;
    struct row_state *states; // with room for each product that shares the rows
    float *outliers;
    uint8_t *workers;
    int64_t worker_bytes;

    // For rows that are too few to give each thread a tile: see prepare.c.
    uint8_t *lone_rows;
    float *activated;

    struct prepared_tokens *tokens; // NULL unless rows of x may repeat
};

// An empty row block, with room for `rows` or for as many as a row block ever takes.
struct row_block nib_cpu_take_row_block(const nib_context *context, struct arena *arena,
                                        int64_t rows);

// What the threads have to share, before any expert's rows are cut into batches.
struct breadth {
    int64_t panels;  // of all the weights that meet a batch
    int64_t experts; // in a row block, roughly
};

// Adds as many of an expert's rows as suit the row block, and returns that number, which may be 0.
int64_t nib_cpu_add_to_row_block(const nib_context *context, const struct cpu_weight *weight,
                                 struct breadth breadth, struct row_block *block, int64_t expert,
                                 int64_t rows);

struct prepared_tokens nib_cpu_take_tokens(struct arena *arena, const struct cpu_weight *weight,
                                           int64_t tokens, int64_t top_k);

struct workspace nib_cpu_take_workspace(const nib_context *context, struct arena *arena,
                                        const struct cpu_weight *weight, int64_t rows);

void nib_cpu_multiply(const nib_context *context, const struct product *product,
                      const struct row_block *block, const struct workspace *workspace);

// Workspaces for products that take turns, and so lie in the same memory.
void nib_cpu_take_workspaces(const nib_context *context, struct arena *arena,
                             const struct product *products, int count, int64_t rows,
                             struct workspace *workspaces);

// For up to MOST_SHARED products of one x. Those that would prepare it alike prepare it once.
void nib_cpu_multiply_shared(const nib_context *context, const struct product *products, int count,
                             const struct row_block *block, const struct workspace *workspaces);

#endif
