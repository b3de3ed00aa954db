/* One request, from its headers to its response. */
#ifndef SNUG_SERVER_ROUTES_H
#define SNUG_SERVER_ROUTES_H

#include "server/state.h"

/* Called once for the headers, once for each part of the body, then until there is a response. */
enum MHD_Result routes_handle(Client *client, const char *path, const char *method,
                              const char *part, size_t *part_length);
/* Whether a suspended client can go on. */
bool routes_have_news(const Client *client);
/* Lets go of all that the request held, however it ended. */
void routes_forget(Client *client);

#endif
