#include "stored.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

nib_stored request_for(const char *convention, const nib_quantized *weight, bool stacked) {
    nib_stored request = {.convention = convention,
                          .experts = stacked ? weight->experts : 0,
                          .rows = weight->rows,
                          .columns = weight->columns,
                          .scale_dtype = weight->scale_dtype,
                          .act_order = weight->g_idx != NULL};
    (void)snprintf(request.format, sizeof request.format, "%s", weight->format);
    return request;
}

nib_stored allocate_stored(nib_stored request) {
    OK(nib_stored_plan(context, &request));
    for (int role = 0; role < NIB_ROLES; role++)
        if (request.tensors[role].dtype)
            request.tensors[role].data = new_buffer(request.tensors[role].bytes, 1);
    return request;
}

nib_quantized import_part(const nib_stored *stored, const nib_part *part) {
    size_t bytes = 0;
    nib_quantized imported;
    OK(nib_import_size(context, stored, part, &bytes));
    OK(nib_import(context, stored, part, bytes ? new_buffer((int64_t)bytes, 1) : NULL, bytes,
                  &imported));
    return imported;
}

nib_quantized expert_of(nib_quantized weight, int64_t expert) {
    for (nib_plane_role role = 0; role < NIB_PLANE_ROLES; role++) {
        nib_plane plane = nib_quantized_plane(&weight, role);
        if (plane.data) plane.data = (char *)plane.data + expert * plane.expert_bytes;
        nib_quantized_set_plane(&weight, role, plane);
    }
    if (weight.g_idx) weight.g_idx += expert * weight.g_idx_stride;
    weight.experts = 1;
    return weight;
}

static nib_range random_range(int64_t length) {
    int64_t begin = random_below(length);
    return (nib_range){begin, begin + 1 + random_below(length - begin)};
}

nib_part random_part(const nib_quantized *whole) {
    nib_part part = {.experts = random_range(whole->experts)};
    part.rows = random_range(whole->rows);
    part.columns = random_range(whole->columns);
    return part;
}

nib_part whole_part(const nib_quantized *whole) {
    return (nib_part){{0, whole->experts}, {0, whole->rows}, {0, whole->columns}};
}

void assert_holds(const nib_quantized *found, const nib_quantized *whole, const double *decoded,
                  nib_part part, double tolerance) {
    int64_t experts = part.experts.end - part.experts.begin, rows = part.rows.end - part.rows.begin;
    nib_matrix values = new_matrix(NIB_F32, experts * rows, part.columns.end - part.columns.begin);
    OK(nib_dequantize(context, found, &values));
    const char *next = values.data; // at any alignment
    for (int64_t e = part.experts.begin; e < part.experts.end; e++)
        for (int64_t n = part.rows.begin; n < part.rows.end; n++)
            for (int64_t k = part.columns.begin; k < part.columns.end; k++, next += sizeof(float)) {
                float value = 0;
                memcpy(&value, next, sizeof value);
                float expected = (float)decoded[(e * whole->rows + n) * whole->columns + k];
                if (!(fabsf(value - expected) <= tolerance * fabsf(expected)))
                    fail_msg("[%d, %d, %d] is %a, not %a", (int)e, (int)n, (int)k, value, expected);
            }
}
