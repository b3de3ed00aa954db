/* The files of web/, which assets.cmake builds into the program. */
#ifndef SNUG_SERVER_ASSETS_H
#define SNUG_SERVER_ASSETS_H

#include <stddef.h>

typedef struct Asset {
    const char *path; /* "/index.html" */
    const char *type;
    const unsigned char *bytes;
    size_t length;
} Asset;

/* Ends in a row of zeros. */
extern const Asset server_assets[];

#endif
