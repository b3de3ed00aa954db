/* What the server says about itself. None of it waits for the model. */
#ifndef SNUG_SERVER_STATUS_H
#define SNUG_SERVER_STATUS_H

#include "server/state.h"

void status_write_health(Server *server, Window *out);
void status_write_model(Server *server, Window *out);
void status_write_models(Server *server, Window *out);
/* The plan and its live use, as JSON. */
void status_write_plan(Server *server, Window *out);
/* In Prometheus's text format. */
void status_write_metrics(Server *server, Window *out);

#endif
