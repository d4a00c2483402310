// Memory by the page.
#ifndef NIB_GGML_PAGES_H
#define NIB_GGML_PAGES_H

#include <stddef.h>

// Gives NULL if there is no memory. The pages are huge where the system allows.
void *map_pages(size_t bytes);
void unmap_pages(void *memory, size_t bytes);

// If these bytes lie in a mapped file, stops counting them against the process. They stay readable.
void drop_file_pages(const void *data, size_t bytes);

#endif
