//! Which of a machine's copies of ROCm the plugin loads.
