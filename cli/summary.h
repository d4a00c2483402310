// Prints the report of inspect, quantize and convert.
#ifndef NIBBLAS_CLI_SUMMARY_H
#define NIBBLAS_CLI_SUMMARY_H

#include "json.h"
#include "output.h"

#include <nibblas/rewrite.h>

// In a long table, layers that differ only in the numbers in their names share a line, unless
// `each` is set.
void print_layers(const nib_report *report, bool each);
void print_formats(const nib_report *report);
void print_findings(const nib_report *report);

// Adds the report's members to an object.
void write_report(json_object *json, const nib_report *report);

#endif
