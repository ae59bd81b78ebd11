"""Runs the code in the first argument, which defines handle_next, with Django's ORM until the inbox is empty."""

import os
import sys
from urllib.parse import urlsplit

import django
from django.conf import settings
from django.db import models

url = urlsplit(os.environ["DATABASE_URL"])
login = {"HOST": url.hostname, "PORT": url.port, "USER": url.username, "PASSWORD": url.password}
settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", "NAME": url.path[1:], **login}})
django.setup()


class Stock(models.Model):
    sku = models.TextField(primary_key=True)
    units = models.IntegerField()

    class Meta:
        app_label, db_table = "warehouse", "stock"


def reserve(order):
    Stock.objects.filter(sku=order["sku"]).update(units=models.F("units") - order["units"])
    if order["units"] < 0:
        raise ValueError("negative units")
    return order


block = {}
exec(sys.argv[1], block)
while block["handle_next"](reserve):
    pass
