// Replaced by pass.h.
#pragma once

#include <cub/util_type.cuh>

#include "parallel/pass.h"
