/* The files of the web page, which assets.cmake embeds in the program. */
#ifndef SNUG_SERVER_ASSETS_H
#define SNUG_SERVER_ASSETS_H

#include <stddef.h>

typedef struct Asset {
    const char *path; /* The path of the URL, such as "/index.html". */
    const char *type; /* The value of the Content-Type header. */
    const unsigned char *bytes;
    size_t length;
} Asset;

/* The last row has a NULL path. */
extern const Asset server_assets[];

/* The total length of the assets, which become resident once they have been served. */
extern const size_t server_assets_bytes;

#endif
