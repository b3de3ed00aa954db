/* Opens a model from the Hugging Face cache, after downloading what the request needs. Each
 * download takes a lock, can resume, and has its hash checked. */
#ifndef SNUG_HUB_DOWNLOAD_H
#define SNUG_HUB_DOWNLOAD_H

#include "hub/hub.h"
#include "hub/name.h"

snug_status download_model(Ledger *ledger, const HubName *name, const HubRequest *request,
                           Location *location, snug_error *error);

#endif
