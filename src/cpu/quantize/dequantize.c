#include "cpu/quantize/dequantize.h"

#include "cpu/quantize/runs.h"
#include "cpu/sweep.h"

void nib_expand_rows(const struct tier *tier, const struct view *source, int64_t expert,
                     nib_range rows, const nib_matrix *weights, void *scratch) {
    if (source->format.scale)
        tier->quantize->dequantize_rows(source, expert, rows, weights, scratch);
    else
        convert_runs(
            tier,
            matrix_runs(weights, expert * source->arrays.rows + rows.begin, rows.end - rows.begin),
            plane_runs(source, NIB_PLANE_CODES, element_dtype(source->format.element), expert,
                       rows));
}

int64_t nib_expanding_bytes(const struct view *source, int64_t rows) {
    return 2 * round_up(rows * group_count(source), UNIT) * 4 + 3 * spread_bytes(source, rows);
}

struct job {
    const nib_matrix *weights;
    int64_t rows_each;
};

static void dequantize_item(const struct sweep *sweep, int64_t expert, int64_t item,
                            void *scratch) {
    const struct job *job = sweep->job;
    int64_t first = item * job->rows_each,
            end = smaller(first + job->rows_each, sweep->view->arrays.rows);
    nib_expand_rows(sweep->tier, sweep->view, expert, (nib_range){first, end}, job->weights,
                    scratch);
}

// Short rows go together, to share the work of starting each stage.
static int64_t rows_together(const struct view *source) {
    enum { WEIGHTS = 4096 };
    if (has_row_gaps(source)) return 1;
    return larger(WEIGHTS / larger(source->arrays.columns, group_count(source)), 1);
}

nib_status nib_cpu_dequantize(nib_context *context, const struct view *source,
                              const nib_matrix *weights) {
    int64_t rows = smaller(rows_together(source), source->arrays.rows);
    struct sweep sweep = {dequantize_item,
                          context->tier,
                          source,
                          &(struct job){weights, rows},
                          divide_up(source->arrays.rows, rows),
                          nib_expanding_bytes(source, rows),
                          NULL};
    TRY(nib_reserve_sweep(context, &sweep, 0));
    nib_run_sweep(context, &sweep);
    return NIB_OK;
}
