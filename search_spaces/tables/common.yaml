# What the published tables share. `pretune reproduce` lists them, and `extends: tables/common` starts one of your own.

data: [caltech101, oxford_pets, stanford_cars, oxford_flowers, food101, fgvc_aircraft, dtd, eurosat]
backbone: ViT-B-16:openai
protocol: paper
sampler: grid
seeds: [1, 2, 3]
select_on: none # a table reports every cell, and chooses none
