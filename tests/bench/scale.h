#pragma once

#include "tests/bench/end.h"
#include "tests/bench/plan.h"

// Measurements of one link as its peers grow in number.
namespace verbshim::bench {

// The near end is one link. At the far end each peer is a link with a device context of its own.
void weigh(End& end, const Plan& plan);
// The near end is one rank of a job, and the far end is all the others.
void crowd(End& end, const Plan& plan);

}  // namespace verbshim::bench
