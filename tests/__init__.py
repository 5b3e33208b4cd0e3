import gc

# At the default of 700, the collector runs many times in each import and each test. The threshold
# is set here so that it also holds in the services that the tests start as processes.
gc.set_threshold(20_000)
