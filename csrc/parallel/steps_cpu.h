// Replaced by pass.h.
#pragma once

#include "parallel/pass.h"
