#ifndef SNUG_PLAN_HOST_HOMES_H
#define SNUG_PLAN_HOST_HOMES_H

#include "plan/host/rows.h"

#endif
