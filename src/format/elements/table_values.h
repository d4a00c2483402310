// The values of bitsandbytes' two elements, which index a table of 16 floats from -1 to 1.
#ifndef NIB_FORMAT_ELEMENTS_TABLE_VALUES_H
#define NIB_FORMAT_ELEMENTS_TABLE_VALUES_H

// clang-format off
// Quantiles of the normal distribution.
#define NF4_VALUES(X)                                                                              \
    {X(-1.0f), X(-0.69619280f), X(-0.52507305f), X(-0.39491749f), X(-0.28444138f),                 \
     X(-0.18477343f), X(-0.091050036f), X(0.0f), X(0.079580300f), X(0.16093020f),                  \
     X(0.24611230f), X(0.33791524f), X(0.44070983f), X(0.56261700f), X(0.72295684f), X(1.0f)}

#define BNB_FP4_VALUES(X)                                                                          \
    {X(0.0f), X( 1.0f / 192), X( 2.0f / 3), X( 1.0f), X( 1.0f / 3), X( 0.5f), X( 1.0f / 6), X( 0.25f), \
     X(0.0f), X(-1.0f / 192), X(-2.0f / 3), X(-1.0f), X(-1.0f / 3), X(-0.5f), X(-1.0f / 6), X(-0.25f)}
// clang-format on

#define AS_IS(value) (value)

#endif
