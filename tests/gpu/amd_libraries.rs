//! How the plugin uses rocBLAS, hipBLASLt and MIOpen, on the double.
