"""Host data on a CPU, by BLAS and LAPACK. Nothing here is compiled."""
