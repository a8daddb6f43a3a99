"""The tests of flash_mla_rocm, and the oracle and cases that they share."""
