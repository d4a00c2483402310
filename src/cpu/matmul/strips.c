#include "cpu/matmul/strips.h"

#include "cpu/matmul/margins.h"
#include "cpu/sweep.h"
#include "format/planes.h"

struct strip_job {
    const struct strips *strips;
    nib_weight *weight;
    struct view strip; // a whole panel's rows, with their strides
};

static struct strip_job strip_job_of(const nib_weight *weight, const struct strips *strips) {
    struct strip_job job = {strips, &cpu_weight_of(weight)->common, *strips->piece};
    job.strip.arrays.experts = 1;
    job.strip.arrays.rows = panel_width(cpu_weight_of(weight)->tier);
    (void)nib_measure_view(&job.strip);
    return job;
}

// Points `strip` into scratch, as the rows of the piece that fall in one panel.
static struct pack_job place_strip(const struct strip_job *job, int64_t expert, int64_t item,
                                   void *scratch, struct view *strip) {
    const struct strips *strips = job->strips;
    const nib_quantized *piece = &strips->piece->arrays;
    int64_t width = job->strip.arrays.rows, start = (strips->first_row / width + item) * width;
    int64_t first = larger(start, strips->first_row);
    *strip = job->strip;
    nib_place_planes(&job->strip, scratch, &strip->arrays);
    FOR_EACH_ROLE (role) {
        nib_plane *plane = (nib_plane *)strided_plane(&strip->arrays, role);
        if (plane) plane->row_bytes = strip->sizes.planes[role].row_bytes;
    }
    strip->arrays.global_scale = piece->global_scale ? piece->global_scale + expert : NULL;
    strip->arrays.rows = smaller(start + width, strips->first_row + piece->rows) - first;
    return (struct pack_job){job->weight, strip, strips->first_expert + expert, first};
}

static void fill_panel(const struct sweep *sweep, int64_t expert, int64_t item, void *scratch) {
    const struct strip_job *job = sweep->job;
    const struct strips *strips = job->strips;
    struct view strip;
    struct pack_job part = place_strip(job, expert, item, scratch, &strip);
    strips->move(strips->argument, &strip, expert, part.first_row - strips->first_row);
    sweep->tier->pack_panel(&part, 0, part.first_row / panel_width(sweep->tier),
                            (uint8_t *)scratch + strip.sizes.placed_bytes);
}

static void read_panel(const struct sweep *sweep, int64_t expert, int64_t item, void *scratch) {
    const struct strip_job *job = sweep->job;
    const struct strips *strips = job->strips;
    struct view strip;
    struct pack_job part = place_strip(job, expert, item, scratch, &strip);
    nib_cpu_read_panel(&part);
    strips->move(strips->argument, &strip, expert, part.first_row - strips->first_row);
}

static void find_margins(const struct sweep *sweep, int64_t expert, int64_t unused, void *scratch) {
    (void)unused;
    const struct strip_job *job = sweep->job;
    nib_cpu_find_margins(cpu_weight_of(job->weight), job->strips->first_expert + expert, scratch);
}

static struct sweep panel_sweep(const struct strip_job *job) {
    const struct strips *strips = job->strips;
    int64_t width = job->strip.arrays.rows;
    return (struct sweep){
        .tier = cpu_weight_of(job->weight)->tier,
        .view = strips->piece,
        .job = job,
        .items = divide_up(strips->first_row % width + strips->piece->arrays.rows, width),
        .scratch_bytes = (int64_t)job->strip.sizes.placed_bytes,
    };
}

nib_status nib_cpu_fill_by_strips(nib_context *context, nib_weight *weight,
                                  const struct strips *strips) {
    struct strip_job job = strip_job_of(weight, strips);
    struct sweep sweep = panel_sweep(&job);
    // Packing transposes half of a strip's rows at a time, each padded to whole vectors.
    int64_t transposed = sweep.scratch_bytes + 256 * (int64_t)sweep.tier->lanes;
    sweep.scratch_bytes =
        larger(sweep.scratch_bytes + transposed, nib_cpu_margin_scratch(cpu_weight_of(weight)));
    sweep.step = fill_panel;
    TRY(nib_reserve_sweep(context, &sweep, 0));
    nib_run_sweep(context, &sweep);

    nib_range outputs = {strips->first_row, strips->first_row + strips->piece->arrays.rows};
    sweep.step = find_margins;
    sweep.items = 1;
    if (nib_cpu_moves_margins(cpu_weight_of(weight), outputs)) nib_run_sweep(context, &sweep);
    return NIB_OK;
}

nib_status nib_cpu_read_by_strips(nib_context *context, const nib_weight *weight,
                                  const struct strips *strips) {
    struct strip_job job = strip_job_of(weight, strips);
    struct sweep sweep = panel_sweep(&job);
    sweep.step = read_panel;
    TRY(nib_reserve_sweep(context, &sweep, 0));
    nib_run_sweep(context, &sweep);
    return NIB_OK;
}
