// The instructions that code shared between architectures may use.
#pragma once

#ifdef __HIP__
#include "common/cdna/launch.cuh"
#include "common/cdna/numbers.cuh"
#include "common/cdna/warp.cuh"
#else
#include "common/sm90/copy.cuh"
#include "common/sm90/launch.cuh"
#include "common/sm90/numbers.cuh"
#include "common/sm90/warp.cuh"
#endif
