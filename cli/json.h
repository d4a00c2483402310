// Builds and prints the documents of --json, with json-c. A lack of memory ends the command.
#ifndef NIBBLAS_CLI_JSON_H
#define NIBBLAS_CLI_JSON_H

#include <json_object.h>
#include <stdbool.h>

json_object *new_object(void);

// Each adds a member to an object, or an element to an array, for which `key` is NULL.
json_object *add_object(json_object *parent, const char *key);
json_object *add_array(json_object *parent, const char *key);
void add_string(json_object *parent, const char *key, const char *value); // NULL gives null
void add_integer(json_object *parent, const char *key, int64_t value);
void add_number(json_object *parent, const char *key, double value); // null unless finite
void add_boolean(json_object *parent, const char *key, bool value);

// Puts the element, and adds only its text to a long array, which then takes far less memory.
void add_finished(json_object *array, json_object *element);

// It lasts as long as the value.
const char *json_text(json_object *value);

// Prints the document to standard output, and puts it.
void print_json(json_object *document);

#endif
