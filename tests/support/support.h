#pragma once

// Helpers over public verbs, for programs that run on the simulated device and on real ones alike.
// A helper that fails throws std::runtime_error with the verb's name and its errno.

#include "tests/support/device.h"
#include "tests/support/fork.h"
#include "tests/support/handles.h"
#include "tests/support/payload.h"
#include "tests/support/queue_pair.h"
#include "tests/support/threads.h"
#include "tests/support/wait.h"
