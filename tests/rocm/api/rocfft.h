// The part of rocFFT's interface that the double implements.
#pragma once

#include <cstddef>

enum rocfft_status_e : unsigned {
    rocfft_status_success = 0,
    rocfft_status_failure = 1,
    rocfft_status_invalid_arg_value = 2,
    rocfft_status_invalid_dimensions = 3,
    rocfft_status_invalid_array_type = 4,
    rocfft_status_invalid_strides = 5,
    rocfft_status_invalid_work_buffer = 8,
};

enum rocfft_transform_type_e : unsigned {
    rocfft_transform_type_complex_forward = 0,
    rocfft_transform_type_complex_inverse = 1,
    rocfft_transform_type_real_forward = 2,
    rocfft_transform_type_real_inverse = 3,
};

enum rocfft_precision_e : unsigned {
    rocfft_precision_single = 0,
    rocfft_precision_double = 1,
};

enum rocfft_result_placement_e : unsigned {
    rocfft_placement_inplace = 0,
    rocfft_placement_notinplace = 1,
};

enum rocfft_array_type_e : unsigned {
    rocfft_array_type_complex_interleaved = 0,
    rocfft_array_type_real = 2,
    rocfft_array_type_hermitian_interleaved = 3,
    rocfft_array_type_unset = 5,
};

using rocfft_status = rocfft_status_e;
using rocfft_transform_type = rocfft_transform_type_e;
using rocfft_precision = rocfft_precision_e;
using rocfft_result_placement = rocfft_result_placement_e;
using rocfft_array_type = rocfft_array_type_e;
using rocfft_plan = struct rocfft_plan_t*;
using rocfft_plan_description = struct rocfft_plan_description_t*;
using rocfft_execution_info = struct rocfft_execution_info_t*;

extern "C" {
rocfft_status rocfft_setup();
rocfft_status rocfft_cleanup();

rocfft_status rocfft_plan_description_create(rocfft_plan_description* description);
rocfft_status rocfft_plan_description_destroy(rocfft_plan_description description);
rocfft_status rocfft_plan_description_set_scale_factor(rocfft_plan_description description,
                                                       double scale);
rocfft_status rocfft_plan_description_set_data_layout(
    rocfft_plan_description description, rocfft_array_type in_type, rocfft_array_type out_type,
    const size_t* in_offsets, const size_t* out_offsets, size_t in_rank, const size_t* in_strides,
    size_t in_distance, size_t out_rank, const size_t* out_strides, size_t out_distance);

rocfft_status rocfft_plan_create(rocfft_plan* plan, rocfft_result_placement placement,
                                 rocfft_transform_type type, rocfft_precision precision,
                                 size_t rank, const size_t* lengths, size_t batch,
                                 rocfft_plan_description description);
rocfft_status rocfft_plan_destroy(rocfft_plan plan);
rocfft_status rocfft_plan_get_work_buffer_size(rocfft_plan plan, size_t* bytes);

rocfft_status rocfft_execution_info_create(rocfft_execution_info* info);
rocfft_status rocfft_execution_info_destroy(rocfft_execution_info info);
rocfft_status rocfft_execution_info_set_stream(rocfft_execution_info info, void* stream);
rocfft_status rocfft_execution_info_set_work_buffer(rocfft_execution_info info, void* buffer,
                                                    size_t bytes);
rocfft_status rocfft_execute(rocfft_plan plan, void** in, void** out, rocfft_execution_info info);

rocfft_status rocfft_cache_serialize(void** buffer, size_t* bytes);
rocfft_status rocfft_cache_buffer_free(void* buffer);
rocfft_status rocfft_cache_deserialize(const void* buffer, size_t bytes);
}
