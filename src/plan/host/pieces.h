#ifndef SNUG_PLAN_HOST_PIECES_H
#define SNUG_PLAN_HOST_PIECES_H

#include "plan/host/rows.h"

#endif
