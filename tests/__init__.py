import gc

# At the default of 700, the collector runs many times in each import and each test. It is set here
# so that the services which the tests start as processes get it too.
gc.set_threshold(20_000)
