// All of Lockstep's C++ API.
#pragma once

#include "lockstep/errors.hpp"
#include "lockstep/group.hpp"
#include "lockstep/parallel.hpp"
#include "lockstep/sharded.hpp"
#include "lockstep/stats.hpp"
