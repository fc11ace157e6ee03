# Figure A of QNet's supplement.

extends: common.yaml
data: [imagenet, caltech101, oxford_pets, stanford_cars, oxford_flowers, food101, fgvc_aircraft, sun397, dtd, eurosat,
       ucf101]
parameters:
  method: [cocoop, maple, qnet]
  depth: 1
