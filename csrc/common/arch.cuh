// The instructions that the scheduler, the softmax and the combine need from an architecture.
#pragma once

#include "common/sm90/launch.cuh"
#include "common/sm90/numbers.cuh"
#include "common/sm90/warp.cuh"
