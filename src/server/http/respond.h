/* Hands responses to libmicrohttpd. Each returns MHD_NO if the connection has to close instead. */
#ifndef SNUG_SERVER_HTTP_RESPOND_H
#define SNUG_SERVER_HTTP_RESPOND_H

#include "server/assets.h"
#include "server/state.h"

#define JSON_TYPE "application/json"

/* Of the request; NULL if it has none. */
const char *client_header(const Client *client, const char *name);
/* Sets it aside until its exchange has news. */
void client_suspend(Client *client);

/* `allowed_methods` is for a 405. */
enum MHD_Result respond_with_rejection(Client *client, const Rejection *rejection,
                                       const char *allowed_methods);
enum MHD_Result respond_with_status(Client *client, const char *type,
                                    void (*write)(Server *, Window *));
enum MHD_Result respond_with_asset(Client *client, const Asset *file);
enum MHD_Result respond_to_preflight(Client *client);
/* Its completion has not failed, and is ready unless the client is owed a keep-alive. */
enum MHD_Result respond_with_answer(Client *client);
/* When a client that waits for the model must be sent something, or it may hang up. */
double respond_keep_alive_due(const Client *client);

#endif
