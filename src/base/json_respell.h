#include "base/json_parser.h"
