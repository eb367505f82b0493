cz_add_test(fill_auto)
cz_add_test(reading)
cz_add_test(schedules)
cz_add_test(settings)
